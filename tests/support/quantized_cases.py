"""Small plans whose weights have names, so that they can be quantized and take adapters."""

import torch

from autodeploy.backends.program import Limits
from autodeploy.graph.nodes import columns
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter, LoraWeights
from autodeploy.plan import Node, Plan, rows
from autodeploy.quantization.kinds import ENCODINGS
from autodeploy.quantization.quantized_weight import QuantizedWeight
from tests.support.op_cases import BATCH, NUM_IDS, Case

LAYOUTS = {
    "int4": {"kind": "int4", "group": 32},
    "int4, zeros, ragged": {"kind": "int4", "group": 48, "zeros": True, "scale_type": torch.float32},
    "int4, shuffled": {"kind": "int4", "group": 64, "zeros": True, "shuffled": True},
    "int4_nl": {"kind": "int4_nl", "group": 32},
    "int8": {"kind": "int8", "group": 64},
    "int8, zeros, by row": {"kind": "int8", "group": 10**6, "zeros": True, "scale_type": torch.bfloat16},
    "fp8": {"kind": "fp8", "group": 32, "scale_type": torch.float32},
}
# The kinds of GGUF and ModelOpt. `shared` groups have one float scale.
PUBLISHED = {
    "int5": {"kind": "int5", "group": 32},
    "q4_k": {"kind": "q4_k", "group": 32, "shared": 2},
    "q5_k": {"kind": "q5_k", "group": 32, "shared": 8},
    "q6_k": {"kind": "q6_k", "group": 16, "shared": 4},
    "iq4_nl": {"kind": "iq4_nl", "group": 32},
    "iq4_xs": {"kind": "iq4_xs", "group": 32, "shared": 8},
    "mxfp4": {"kind": "mxfp4", "group": 32, "shared": 10**6},
    "nvfp4": {"kind": "nvfp4", "group": 16, "shared": 10**6, "scale_type": torch.float32},
    "q4_k, shuffled": {"kind": "q4_k", "group": 48, "shuffled": True, "scale_type": torch.float32},
    "q6_k, scales not in pairs": {"kind": "q6_k", "group": 16, "shared": 3},
}
# Only the weights of linear layers have input scales.
SCALED = {
    "int4_nl, scaled": {"kind": "int4_nl", "group": 32, "scaled": True},
    "int4, scaled, shuffled": {"kind": "int4", "group": 48, "scaled": True, "shuffled": True},
}
# What the tuned kernels treat in a way of its own.
WIDE_GROUPS = {
    "int4, groups of 128": {"kind": "int4", "group": 128, "zeros": True},
    "fp8, by row": {"kind": "fp8", "group": 10**6, "scale_type": torch.bfloat16},
    "fp8, groups of 128": {"kind": "fp8", "group": 128, "scale_type": torch.float32},
}


class Named(Case):
    """A `Case` whose weights come from a checkpoint, by name. With a `layout` from `LAYOUTS` they are quantized."""

    def __init__(self, **layout):
        super().__init__()
        self.layout = layout
        self.weights = {}

    def weight(self, *shape):
        name = f"w{len(self.weights)}"
        if self.layout:
            self.weights[name] = self.quantized(shape, **self.layout)
        else:
            self.weights[name] = self.random(*shape) / shape[-1] ** 0.5
        return Node("weight", shape, name=name)

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def integers(self, shape, low, high, dtype=torch.int8):
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype)

    def quantized(
        self, shape, kind, group, zeros=False, shuffled=False, scale_type=torch.float16, scaled=False, shared=1
    ):
        encoding = ENCODINGS[kind]
        bound = 2 ** (encoding.bits - 1)
        groups = torch.arange(shape[-1]) // group
        if shuffled:
            groups = groups[torch.randperm(len(groups), generator=self.generator)]
        codes = self.integers(shape, -bound, bound)
        if kind == "fp8":
            codes = (self.random(*shape) * 60).to(torch.float8_e4m3fn).view(torch.int8)
        largest = max(map(abs, encoding.levels or [bound]))
        owners = torch.arange(int(groups.max()) + 1) // shared

        def floats(divisor):
            values = self.random(*shape[:-1], int(owners[-1]) + 1) / divisor / shape[-1] ** 0.5
            return values.to(scale_type)[..., owners]

        scales = floats(largest * (64 if encoding.sub_scale_type else 1))
        offsets = self.integers(scales.shape, -bound, bound + 1, torch.int16)
        fields = {"input_scales": self.random(shape[-1]).div(2).exp2() if scaled else None}
        if encoding.sub_scale_type:
            sizes = self.random(*scales.shape).mul(48).clamp(-128, 127)
            sub_scales = sizes if encoding.sub_scale_type == "int8" else sizes.abs()
            fields["sub_scales"] = sub_scales.to(getattr(torch, encoding.sub_scale_type)).view(torch.int8)
        if encoding.has_mins:
            fields |= {"mins": floats(64), "sub_mins": self.integers(scales.shape, 0, 64)}
        return QuantizedWeight(kind, codes, scales, groups, offsets if zeros else None, **fields)

    def adapter(self, names, rank, gains=False):
        """A random LoRA adapter for the weights in `names`, which spaces separate."""

        def change(outputs, inputs):
            factors = self.random(rank, inputs) / inputs**0.5, self.random(outputs, rank) / rank**0.5
            return LoraWeights(*factors, self.random(outputs) / 2 if gains else None)

        return Adapter(b"", {name: change(*self.weights[name].shape) for name in names.split()})

    def program(self, make, output, threads=2, adapters=0, **_):
        plan = Plan(output, self.tensors)
        matmuls = [x for x in plan.runtime_nodes() if adapters and x.op in ("linear", "gated_linear")]
        for index, node in enumerate(x for x in matmuls if not x["adapters"]):  # Programs may share their nodes.
            on_logit_rows = node["x"].op == "select_rows"
            node.args |= {"adapters": Node("adapters", (), index=index), "batch": BATCH, "on_logit_rows": on_logit_rows}
        quant_types = {name: x.kind for name, x in self.weights.items() if isinstance(x, QuantizedWeight)}
        limits = Limits(320, 8, 320, 320, 64, 32, torch.float32, threads, max_adapters=adapters)
        return make(plan, Constants(self.tensors, self.weights.__getitem__, quant_types=quant_types), limits)


def every_code(kind):
    """A matrix that has each code in each of its 32 columns, under scales that leave it exact in 16 bits."""
    encoding = ENCODINGS[kind]
    count = 2**encoding.bits
    codes = ((torch.arange(count)[:, None] + torch.arange(32)) % count - count // 2).to(torch.int8)
    if kind == "fp8":
        codes = codes.where(codes & 127 != 127, 0)  # Those are NaN.
    groups = torch.arange(32) // encoding.sub_group
    ones = torch.ones(count, 32 // encoding.sub_group)
    fields = {}
    if encoding.sub_scale_type:
        fields["sub_scales"] = (2 * ones.cumsum(1)).to(getattr(torch, encoding.sub_scale_type)).view(torch.int8)
    if encoding.has_mins:
        fields |= {"mins": ones, "sub_mins": 3 * ones.to(torch.int8)}
    return QuantizedWeight(kind, codes, ones, groups, **fields)


def mlp(case, width=100, inner=75):
    """A gated MLP between an embedding and the output head that is tied to it."""
    table = case.weight(NUM_IDS, width)
    x = rows("embedding", width, table=table, ids=case.ids)
    gate = {"weight": case.weight(2 * inner, width), "bias": case.constant(2 * inner), "activation": "silu"}
    x = rows("linear", width, x=rows("gated_linear", inner, x=x, **gate), weight=case.weight(width, inner))
    return rows("linear", NUM_IDS, x=rows("select_rows", width, x=x, batch=BATCH), weight=table)


def untied_mlp(case, width=100, inner=75):
    gate = {"weight": case.weight(2 * inner, width), "bias": None, "activation": "silu"}
    return rows(
        "linear", width, x=rows("gated_linear", inner, x=case.input(width), **gate), weight=case.weight(width, inner)
    )


def experts(case):
    """A mixture of five gated experts, of which each token takes two."""
    choice = rows("route", 4, logits=case.input(5), count=2, scoring="softmax", normalised=True)
    ids = columns(choice, 2, 4)
    gate = {"weight": case.weight(5, 80, 70), "activation": "silu", "gated": True}
    x = rows("expert_linear", 80, x=case.input(70), ids=ids, **gate)
    return rows("expert_linear", 66, x=x, weight=case.weight(5, 33, 40), ids=ids)

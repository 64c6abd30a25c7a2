"""Writes each canonical op as an instruction of program.h, and loads the weights that it needs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library
from autodeploy.backends.cpu.lora import AdapterTables
from autodeploy.backends.cpu.memory import Arena, in_panels, pack, pack_as_integers, pack_coded
from autodeploy.backends.cpu.shm_collectives import ShmCommunicator
from autodeploy.backends.program import aligned
from autodeploy.ops.collective import COLLECTIVES
from autodeploy.ops.constants import Constants
from autodeploy.ops.state import PagedCache
from autodeploy.plan import INPUTS, Node, Plan

_TYPES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}
_KINDS = {"int8": "INT8", "int4": "INT4", "fp8": "FLOAT8"}
Fields = dict[str, Any]


def has_kernel(node: Node, plan: Plan, library: Library) -> bool:
    if node.op not in _ENCODERS or node.dtype != torch.float32:
        return False
    if node.op == "embedding":  # Ids that the model computes travel as float32.
        return node["ids"].op in INPUTS or node["table"].shape[0] <= 2**24
    if node.op in ("write_cache", "paged_attention"):
        spec = plan.caches[node["cache"]["index"]]
        if max(spec.key_dim, spec.value_dim) > library.c.MAX_HEAD_DIM:
            return False
    if node.op == "scan" and plan.states[node["state"]["index"]][1] > library.c.MAX_HEAD_DIM:
        return False
    if node.op == "route" and node["logits"].width > library.c.MAX_EXPERTS:
        return False
    return all(x.dtype == torch.float32 for x in node.inputs if x is not node["ids"] and x is not node["index"])


def takes_int16_cache(plan: Plan, library: Library) -> bool:
    """Its layout pairs the entries of a key, and only the kernels read it."""
    users = [node for node in plan.runtime_nodes() if node.op in ("write_cache", "paged_attention")]
    return all(has_kernel(node, plan, library) for node in users) and not any(x.key_dim % 2 for x in plan.caches)


def _slots(node: Node) -> int:
    return node["weight"].shape[0] if node["ids"] is None else node["ids"].width


class Encoder:
    def __init__(
        self,
        library: Library,
        constants: Constants,
        buffers: Mapping[Node, Tensor],
        caches: list[PagedCache],
        states: list[Tensor],
        steps: list[Node],
        adapters: AdapterTables,
        exchange: ShmCommunicator | None = None,
        use_int16: bool = False,
    ) -> None:
        self.use_int16 = use_int16
        self.has_packed = False
        self.library = library
        self.constants = constants
        self.buffers = buffers
        self.caches = caches
        self.states = states
        self.weights = Arena()
        self.adapters = adapters
        self.exchange = exchange
        # The scratch that products need: for each token's tiled input, and for sorting rows by expert.
        self.floats_per_token = self.floats_per_step = 0
        self.multiplied = {node["weight"] for node in steps if node.op == "linear"}
        self.packed: dict[tuple[Node, bool], Fields] = {}

    def encode(self, node: Node, on_logit_rows: bool) -> Fields:
        kernel, fields = _ENCODERS[node.op](self, node)
        return {
            "kernel": self.enum(kernel),
            "on_logit_rows": on_logit_rows,
            "width": node.width,
            "out": self.rows(node),
            **fields,
        }

    def enum(self, name: str) -> int:
        return getattr(self.library.c, name.upper())

    def rows(self, node: Node | None) -> Fields:
        if node is None or node.is_constant:
            return {"data": self.vector(node), "stride": 0}
        return {"data": self.library.pointer(self.buffers[node]), "stride": self.buffers[node].stride(0)}

    def vector(self, node: Node | None) -> Any:
        return self.library.pointer(None if node is None else self.weights.copy(self.constants(node), torch.float32))

    def stored(self, node: Node) -> Tensor:
        tensor = self.constants(node)
        return tensor if tensor.dtype in _TYPES else tensor.float()

    def matrix(self, data: Tensor, count: int, depth: int) -> Fields:
        return {
            "data": self.library.pointer(data),
            "type": self.enum(_TYPES[data.dtype]),
            "count": count,
            "depth": depth,
            "inputs": depth,
        }

    def panels(self, weight: Node, gated: bool) -> Fields:
        if (weight, gated) not in self.packed:
            self.packed[weight, gated] = self.coded_panels(weight, gated) or self.float_panels(weight, gated)
        return self.packed[weight, gated]

    def float_panels(self, weight: Node, gated: bool) -> Fields:
        matrix = self.stored(weight)
        width = self.library.panel_width
        depth = aligned(weight.shape[-1], self.library.c.PACKED_BLOCK)
        is_smaller = 12 * depth + 32 < 16 * weight.shape[-1]  # In bits, with the padding and the scale.
        if self.use_int16 and matrix.dtype == torch.bfloat16 and is_smaller:
            data = pack_as_integers(self.weights, matrix, self.library, gated)
            self.has_packed = True
            sizes = {"count": data.shape[-2] * width, "depth": depth}
            return {"data": self.library.pointer(data), "type": self.enum("packed"), "inputs": weight.shape[-1]} | sizes
        data = pack(self.weights, matrix, width, gated)
        return self.matrix(data, data.shape[-4] * width, weight.shape[-1])

    def coded_panels(self, weight: Node, gated: bool) -> Fields | None:
        if not (coded := self.constants.quantized(weight)):
            return None
        blocks, order = coded.in_blocks()
        data, scale_type = pack_coded(self.weights, blocks, self.library.panel_width, gated)
        return {
            "data": self.library.pointer(data),
            "type": self.enum(_KINDS[coded.kind]),
            "count": data.shape[-3] * self.library.panel_width,
            "depth": blocks.shape[-1],
            "inputs": weight.shape[-1],
            "group": blocks.group_size,
            "scale_type": self.enum(_TYPES[scale_type]),
            "terms": int(coded.kind != "fp8"),
            "has_zeros": blocks.zeros is not None,
            "order": self.library.pointer(None if order is None else self.weights.copy(order, torch.int32)),
        }

    def cache(self, node: Node) -> Fields:
        cache = self.caches[node["index"]]
        keys = cache.keys
        values = cache.values
        return {
            **{name: self.library.pointer(tensor) for name, tensor in vars(cache).items()},
            "block_stride": keys.stride(0) * keys.itemsize,
            "head_stride": keys.stride(1) * keys.itemsize,
            "type": self.enum(str(keys.dtype).removeprefix("torch.")),
            "heads": keys.shape[1],
            "block_size": keys.shape[2],
            "key_dim": keys.shape[3],
            "value_dim": values.shape[3],
        }

    def linear(self, node: Node) -> tuple[str, Fields]:
        gated = node.op == "gated_linear" or bool(node["gated"])
        weight = self.panels(node["weight"], gated)
        products = _slots(node) if node.op == "expert_linear" else 1
        self.floats_per_token = max(self.floats_per_token, products * (aligned(weight["depth"]) + 1))
        fields = {"x": self.rows(node["x"]), "weight": weight, "gated": gated}
        if node["adapters"]:
            fields["adapters"] = self.adapters.tables[node["adapters"]["index"]]
        if node["bias"] is not None:
            bias = in_panels(self.constants(node["bias"]).unsqueeze(-1), self.library.panel_width, gated)
            fields["bias"] = self.library.pointer(self.weights.copy(bias, torch.float32))
        return "linear", {"linear": fields | {"activation": self.enum(node["activation"] or "identity")}}

    def experts(self, node: Node) -> tuple[str, Fields]:
        experts, _, depth = node["weight"].shape
        self.floats_per_step = max(self.floats_per_step, 2 * (experts + 1))
        own = {"ids": self.rows(node["ids"]), "experts": experts, "slots": _slots(node)}
        return "experts", {"linear": self.linear(node)[1]["linear"] | own | {"own_inputs": node["x"].width > depth}}

    def route(self, node: Node) -> tuple[str, Fields]:
        fields = {
            "logits": self.rows(node["logits"]),
            "bias": self.vector(node["bias"]),
            "experts": node["logits"].width,
        }
        fields |= {name: node.args.get(name, 1) for name in ("scale", "groups", "kept_groups", "group_best")}
        fields["eps"] = node.args.get("eps", 1e-20)
        return "route", {"route": fields | {"softmax": node["scoring"] == "softmax", "normalised": node["normalised"]}}

    def state(self, node: Node) -> Fields:
        state = self.states[node["index"]]
        return {"data": self.library.pointer(state), "stride": state.stride(0)}

    def conv(self, node: Node) -> tuple[str, Fields]:
        fields = {"x": self.rows(node["x"]), "states": self.state(node["state"]), "taps": node["weight"].shape[0]}
        fields |= {name: self.vector(node[name]) for name in ("weight", "bias")}
        return "conv", {"conv": fields | {"activation": self.enum(node["activation"] or "identity")}}

    def scan(self, node: Node) -> tuple[str, Fields]:
        _, heads, key_dim, value_dim = self.states[node["state"]["index"]].shape
        fields = {name: self.rows(node[name]) for name in ("query", "key", "value", "decay", "beta")}
        sizes = {"heads": heads, "key_heads": node["key"].width // key_dim, "key_dim": key_dim, "value_dim": value_dim}
        rest = {"states": self.state(node["state"]), "rates": self.vector(node["rates"])}
        return "scan", {
            "scan": fields | sizes | rest | {"decay_by_key": not node["rates"] and node["decay"].width > heads}
        }

    def gather(self, node: Node) -> tuple[str, Fields]:
        index = self.library.pointer(self.weights.copy(self.constants(node["index"]), torch.int32))
        fields = {name: self.rows(node[name]) for name in ("x", "y")}
        return "gather", {"gather": fields | {"index": index, "x_width": node["x"].width}}

    def norm(self, node: Node) -> tuple[str, Fields]:
        fields = {name: self.rows(node[name]) for name in ("x", "residual")}
        fields |= {name: self.vector(node[name]) for name in ("weight", "bias")}
        return "norm", {"norm": fields | {name: node[name] for name in ("eps", "group", "centered")}}

    def elementwise(self, node: Node) -> tuple[str, Fields]:
        y = node["y"] or node["weights"]
        fields = {
            "x": self.rows(node["x"]),
            "y": self.rows(y),
            "y_width": y.width if y else 0,
            "repeat": node["repeat"] or 1,
            "low": -torch.inf if node["low"] is None else node["low"],
            "high": torch.inf if node["high"] is None else node["high"],
            "activation": self.enum(node["activation"] or "identity"),
        }
        return node.op, {"elementwise": fields}

    def embedding(self, node: Node) -> tuple[str, Fields]:
        table = node["table"]
        tied = node["table"] in self.multiplied
        if not (matrix := self.panels(table, gated=False) if tied else self.coded_panels(table, gated=False)):
            data = self.weights.copy(self.stored(table))
            matrix = self.matrix(data, *data.shape)
        ids = self.rows(node["ids"])
        fields = {"ids": ids["data"]} if node["ids"].op in INPUTS else {"computed": ids}
        fields |= {"first": node["first"] or 0, "count": matrix["count"] if table.shape[0] < 0 else table.shape[0]}
        return "embedding", {"embedding": fields | {"table": matrix, "in_panels": tied}}

    def rotation(self, node: Node) -> Fields:
        if node["cos"] is None:
            return {}
        return {
            "cos": self.rows(node["cos"]),
            "sin": self.rows(node["sin"]),
            "dim": node["cos"].width,
            "interleaved": node["interleaved"],
        }

    def rope(self, node: Node) -> tuple[str, Fields]:
        return "rope", {
            "rope": {"query": self.rows(node["x"]), "rotation": self.rotation(node), "head_dim": node["head_dim"]}
        }

    def write_cache(self, node: Node) -> tuple[str, Fields]:
        cache = self.cache(node["cache"])
        fields = {name: self.rows(node[name]) for name in ("query", "key", "value")}
        return "write_cache", {
            "rope": fields | {"rotation": self.rotation(node), "cache": cache, "head_dim": cache["key_dim"]}
        }

    def attention(self, node: Node) -> tuple[str, Fields]:
        cache = self.cache(node["cache"])
        fields = {"query": self.rows(node["query"]), "cache": cache, "chunked": bool(node["chunked"])}
        fields |= {name: self.vector(node[name]) for name in ("sinks", "slopes")}
        options = {"scale": node["scale"], "softcap": node["softcap"] or 0, "window": min(node["window"] or 0, 2**30)}
        return "attention", {"attention": fields | options | {"heads": node["query"].width // cache["key_dim"]}}

    def collective(self, node: Node) -> tuple[str, Fields]:
        assert self.exchange
        return node.op, {"collective": self.exchange.fields(self.rows(node["x"]), node["widths"] or [node.width])}


_ENCODERS: dict[str, Callable[[Encoder, Node], tuple[str, Fields]]] = {
    **dict.fromkeys(("linear", "gated_linear"), Encoder.linear),
    **dict.fromkeys(("norm", "add_norm"), Encoder.norm),
    **dict.fromkeys(("activate", "clamp", "add", "mul", "mix", "overlay", "select_rows"), Encoder.elementwise),
    **dict.fromkeys(COLLECTIVES, Encoder.collective),
    "embedding": Encoder.embedding,
    "gather": Encoder.gather,
    "route": Encoder.route,
    "expert_linear": Encoder.experts,
    "causal_conv": Encoder.conv,
    "scan": Encoder.scan,
    "rope": Encoder.rope,
    "write_cache": Encoder.write_cache,
    "paged_attention": Encoder.attention,
}

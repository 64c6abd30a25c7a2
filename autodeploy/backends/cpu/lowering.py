"""Lowers each canonical op to an `Instruction` of csrc/program.h.

docs/internals/extending.md lists the steps that give an op a CPU kernel.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Fields, Library
from autodeploy.backends.cpu.lora import LoraTables
from autodeploy.backends.cpu.shm_collectives import ShmCommunicator
from autodeploy.backends.cpu.weights import CpuWeights
from autodeploy.backends.program import aligned
from autodeploy.ops.state import PagedCache
from autodeploy.plan import INPUTS, Node, Plan
from autodeploy.utils.dtypes import dtype_name

_CACHE_OPS = ("write_cache", "paged_attention", "paged_compressed_attention", "select_keys")


def has_kernel(node: Node, plan: Plan, library: Library) -> bool:
    """Whether a C kernel can run this node. Otherwise it runs in PyTorch."""
    if node.op not in _LOWERINGS or node.dtype != torch.float32:
        return False
    if node.op == "embedding":  # Ids that the model computes travel as float32.
        return node["ids"].op in INPUTS or node["table"].shape[0] <= 2**24
    if node.op == "sinusoids":
        return True
    if node.op in _CACHE_OPS:
        spec = plan.caches[node["cache"]["index"]]
        if max(spec.key_dim, spec.value_dim) > library.c.MAX_HEAD_DIM:
            return False
    if node.op == "scan" and plan.states[node["state"]["index"]][1] > library.c.MAX_HEAD_DIM:
        return False
    if node.op == "route" and node["logits"].width > library.c.MAX_EXPERTS:
        return False
    return all(x.dtype == torch.float32 for x in node.inputs if x is not node["ids"] and x is not node["index"])


def takes_int16_cache(plan: Plan, library: Library) -> bool:
    """Whether the plan can have an int16 KV cache. Only the kernels read that layout, and it pairs a key's entries."""
    if any(spec.key_dim % 2 for spec in plan.caches):
        return False
    return all(has_kernel(node, plan, library) for node in plan.runtime_nodes() if node.op in _CACHE_OPS)


def _matmuls_per_token(node: Node) -> int:
    if node.op != "expert_linear":
        return 1
    if node["ids"] is None:
        return node["weight"].shape[0]
    return node["ids"].width


class Lowering:
    """Turns nodes into instructions, and loads the weights that they point at.

    The method for an op returns the instruction's kernel, and its member of the union of operands.

    Attributes:
        scratch_per_token: The floats of shared scratch that the matmuls so far need for each token's tiled input.
        scratch_per_step: The floats that they need besides, to sort rows by expert.
    """

    def __init__(
        self,
        library: Library,
        nodes: list[Node],
        weights: CpuWeights,
        buffers: Mapping[Node, Tensor],
        caches: list[PagedCache],
        states: list[Tensor],
        lora: LoraTables,
        communicator: ShmCommunicator | None,
    ) -> None:
        self.scratch_per_token = 0
        self.scratch_per_step = 0
        self._library = library
        self._weights = weights
        self._buffers = buffers
        self._caches = caches
        self._states = states
        self._lora = lora
        self._communicator = communicator
        self._linear_weights = {node["weight"] for node in nodes if node.op == "linear"}

    def lower(self, node: Node, on_logit_rows: bool) -> Fields:
        """The fields of the `Instruction` for a node that `has_kernel`."""
        fields = _LOWERINGS[node.op](self, node)
        if node["cache"] is not None:
            fields["group"] = self._caches[node["cache"]["index"]].group
        return fields | {"on_logit_rows": on_logit_rows, "width": node.width, "out": self._rows(node)}

    def linear(self, node: Node) -> Fields:
        return {"kernel": self._library.c.LINEAR, "linear": self._matmul(node)}

    def experts(self, node: Node) -> Fields:
        experts, _, depth = node["weight"].shape
        self.scratch_per_step = max(self.scratch_per_step, 2 * (experts + 1))
        operands = {
            "ids": self._rows(node["ids"]),
            "experts": experts,
            "slots": _matmuls_per_token(node),
            "own_inputs": node["x"].width > depth,
        }
        return {"kernel": self._library.c.EXPERTS, "linear": self._matmul(node) | operands}

    def route(self, node: Node) -> Fields:
        operands = {
            "logits": self._rows(node["logits"]),
            "bias": self._weights.vector(node["bias"]),
            "scale": node.args.get("scale", 1),
            "eps": node.args.get("eps", 1e-20),
            "experts": node["logits"].width,
            "softmax": node["scoring"] == "softmax",
            "normalised": node["normalised"],
            "groups": node.args.get("groups", 1),
            "kept_groups": node.args.get("kept_groups", 1),
            "group_best": node.args.get("group_best", 1),
        }
        return {"kernel": self._library.c.ROUTE, "route": operands}

    def conv(self, node: Node) -> Fields:
        operands = {
            "x": self._rows(node["x"]),
            "states": self._state(node["state"]),
            "weight": self._weights.vector(node["weight"]),
            "bias": self._weights.vector(node["bias"]),
            "taps": node["weight"].shape[0],
            "activation": self._activation(node),
        }
        return {"kernel": self._library.c.CONV, "conv": operands}

    def scan(self, node: Node) -> Fields:
        _, heads, key_dim, value_dim = self._states[node["state"]["index"]].shape
        operands = {
            "query": self._rows(node["query"]),
            "key": self._rows(node["key"]),
            "value": self._rows(node["value"]),
            "decay": self._rows(node["decay"]),
            "beta": self._rows(node["beta"]),
            "states": self._state(node["state"]),
            "rates": self._weights.vector(node["rates"]),
            "heads": heads,
            "key_heads": node["key"].width // key_dim,
            "key_dim": key_dim,
            "value_dim": value_dim,
            "decay_by_key": node["rates"] is None and node["decay"].width > heads,
        }
        return {"kernel": self._library.c.SCAN, "scan": operands}

    def gather(self, node: Node) -> Fields:
        operands = {
            "index": self._weights.vector(node["index"], torch.int32),
            "x": self._rows(node["x"]),
            "y": self._rows(node["y"]),
            "x_width": node["x"].width,
        }
        return {"kernel": self._library.c.GATHER, "gather": operands}

    def norm(self, node: Node) -> Fields:
        operands = {
            "x": self._rows(node["x"]),
            "residual": self._rows(node["residual"]),
            "weight": self._weights.vector(node["weight"]),
            "bias": self._weights.vector(node["bias"]),
            "eps": node["eps"],
            "group": node["group"],
            "centered": node["centered"],
        }
        return {"kernel": self._library.c.NORM, "norm": operands}

    def elementwise(self, node: Node) -> Fields:
        y = node["y"] or node["weights"]
        operands = {
            "x": self._rows(node["x"]),
            "y": self._rows(y),
            "y_width": y.width if y else 0,
            "repeat": node["repeat"] or 1,
            "low": -torch.inf if node["low"] is None else node["low"],
            "high": torch.inf if node["high"] is None else node["high"],
            "activation": self._activation(node),
        }
        return {"kernel": self._library.enum(node.op), "elementwise": operands}

    def copy(self, node: Node) -> Fields:
        operands = {"x": self._rows(node["x"]), "repeat": 1, "activation": self._activation(node)}
        return {"kernel": self._library.c.ACTIVATE, "elementwise": operands}

    def embedding(self, node: Node) -> Fields:
        table = node["table"]
        is_tied = table in self._linear_weights
        matrix = self._weights.panels(table, gated=False) if is_tied else self._weights.embedding_table(table)
        count = table.shape[0]
        if count < 0:  # It has a row for each position, and its size is known only now.
            count = matrix["count"]
        operands = {"table": matrix, "first": node["first"] or 0, "count": count, "in_panels": is_tied}
        ids = self._rows(node["ids"])
        if node["ids"].op in INPUTS:
            operands["ids"] = ids["data"]
        else:
            operands["computed"] = ids
        return {"kernel": self._library.c.EMBEDDING, "embedding": operands}

    def sinusoids(self, node: Node) -> Fields:
        floats = ("frequencies", "scales", "long_frequencies", "long_scales", "exponents")
        operands = {
            **{name: self._weights.vector(node[name]) for name in floats},
            **{name: self._weights.vector(node[name], torch.int32) for name in ("axes", "is_sine")},
            "positions": self._rows(node["positions"])["data"],
            "num_axes": node["positions"].width,
            "shift": node["shift"] or 0,
            "original_length": node["original_length"] or 0,
            "factor": node["factor"] or 0,
        }
        return {"kernel": self._library.c.SINUSOIDS, "sinusoids": operands}

    def rope(self, node: Node) -> Fields:
        operands = {"query": self._rows(node["x"]), "rotation": self._rotation(node), "head_dim": node["head_dim"]}
        return {"kernel": self._library.c.ROPE, "rope": operands}

    def write_cache(self, node: Node) -> Fields:
        cache = self._cache(node["cache"])
        operands = {
            "query": self._rows(node["query"]),
            "key": self._rows(node["key"]),
            "value": self._rows(node["value"]),
            "rotation": self._rotation(node),
            "cache": cache,
            "head_dim": cache["key_dim"],
        }
        return {"kernel": self._library.c.WRITE_CACHE, "rope": operands}

    def attention(self, node: Node) -> Fields:
        cache = self._cache(node["cache"])
        c = self._library.c
        heads = node["query"].width // cache["key_dim"]
        widens_int8 = cache["type"] == c.INT8 and self._weights.use_int16 and cache["key_dim"] % 2 == 0
        operands = {
            "query": self._rows(node["query"]),
            "cache": cache,
            "in_int16": cache["type"] == c.INT16 or widens_int8,
            "sinks": self._rows(node["sinks"]),
            "biases": self._rows(node["biases"]),
            "num_biases": node["biases"].width // heads if node["biases"] else 0,
            "selected": self._rows(node["selected"]),
            "num_selected": node["selected"].width if node["selected"] else 0,
            "recent": min(node["recent"] or 0, 2**30),
            "group": node["group"] or 1,
            "slopes": self._weights.vector(node["slopes"]),
            "scale": node["scale"],
            "softcap": node["softcap"] or 0,
            "heads": heads,
            "window": min(node["window"] or 0, 2**30),
            "chunked": bool(node["chunked"]),
            "always_causal": bool(node["always_causal"]),
        }
        is_sparse = node["selected"] or node["recent"]
        return {"kernel": c.SPARSE_ATTENTION if is_sparse else c.ATTENTION, "attention": operands}

    def select_keys(self, node: Node) -> Fields:
        cache = self._cache(node["cache"])
        operands = {
            "query": self._rows(node["query"]),
            "weights": self._rows(node["weights"]),
            "cache": cache,
            "heads": node["query"].width // cache["key_dim"],
            "count": node["count"],
            "group": node["group"],
        }
        return {"kernel": self._library.c.SELECT_KEYS, "select_keys": operands}

    def collective(self, node: Node) -> Fields:
        assert self._communicator
        operands = self._communicator.fields(self._rows(node["x"]), node["widths"] or [node.width])
        return {"kernel": self._library.enum(node.op), "collective": operands}

    def _activation(self, node: Node) -> int:
        return self._library.enum(node["activation"] or "identity")

    def _rows(self, node: Node | None) -> Fields:
        """The `Rows` for an operand: its buffer, one constant row for all tokens, or null if it is absent."""
        if node is None or node.is_constant:
            return {"data": self._weights.vector(node), "stride": 0}
        buffer = self._buffers[node]
        return {"data": self._library.pointer(buffer), "stride": buffer.stride(0)}

    def _state(self, node: Node) -> Fields:
        state = self._states[node["index"]]
        return {"data": self._library.pointer(state), "stride": state.stride(0)}

    def _cache(self, node: Node) -> Fields:
        cache = self._caches[node["index"]]
        keys = cache.keys
        pointer = self._library.pointer
        return {
            "keys": pointer(keys),
            "values": pointer(cache.values if cache.values.numel() else keys),  # An empty tensor has no address.
            "key_scales": pointer(cache.key_scales),
            "value_scales": pointer(cache.value_scales),
            "block_stride": keys.stride(0) * keys.itemsize,
            "head_stride": keys.stride(1) * keys.itemsize,
            "type": self._library.enum(dtype_name(keys.dtype)),
            "heads": keys.shape[1],
            "block_size": keys.shape[2],
            "key_dim": keys.shape[3],
            "value_dim": cache.values.shape[3],
        }

    def _rotation(self, node: Node) -> Fields:
        if node["cos"] is None:
            return {}
        return {
            "cos": self._rows(node["cos"]),
            "sin": self._rows(node["sin"]),
            "dim": node["cos"].width,
            "interleaved": node["interleaved"],
        }

    def _matmul(self, node: Node) -> Fields:
        """The fields of `Linear` that linear layers and experts share."""
        gated = node.op == "gated_linear" or bool(node["gated"])
        weight = self._weights.panels(node["weight"], gated)
        tiled = aligned(weight["depth"]) * 33 // 32  # Three 8-bit terms take 11 floats each for 32 inputs.
        scratch = _matmuls_per_token(node) * (tiled + 1)
        self.scratch_per_token = max(self.scratch_per_token, scratch)
        operands = {"x": self._rows(node["x"]), "weight": weight, "gated": gated, "activation": self._activation(node)}
        if node["adapters"]:
            operands["adapters"] = self._lora.tables[node["adapters"]["index"]]
        if node["bias"] is not None:
            operands["bias"] = self._weights.bias(node["bias"], gated)
        return operands


_LOWERINGS: dict[str, Callable[[Lowering, Node], Fields]] = {
    "linear": Lowering.linear,
    "gated_linear": Lowering.linear,
    "norm": Lowering.norm,
    "add_norm": Lowering.norm,
    "activate": Lowering.elementwise,
    "clamp": Lowering.elementwise,
    "add": Lowering.elementwise,
    "mul": Lowering.elementwise,
    "mix": Lowering.elementwise,
    "overlay": Lowering.elementwise,
    "select_rows": Lowering.elementwise,
    "hidden_output": Lowering.copy,
    "embedding": Lowering.embedding,
    "gather": Lowering.gather,
    "route": Lowering.route,
    "expert_linear": Lowering.experts,
    "causal_conv": Lowering.conv,
    "scan": Lowering.scan,
    "sinusoids": Lowering.sinusoids,
    "rope": Lowering.rope,
    "write_cache": Lowering.write_cache,
    "paged_attention": Lowering.attention,
    "paged_compressed_attention": Lowering.attention,
    "select_keys": Lowering.select_keys,
    "all_reduce": Lowering.collective,
    "all_gather": Lowering.collective,
}

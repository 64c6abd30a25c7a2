"""All that a start learns from the model's own code, so that a later start need not run it."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from autodeploy import ops
from autodeploy.errors import DeploymentError
from autodeploy.graph.probe import Probe
from autodeploy.plan import INPUTS, Plan
from autodeploy.store.folder import Folder

_FACTS = "blueprint.json"
_TENSORS = "blueprint.safetensors"
_NO_LIMIT = ("max_positions", None)
_OWN_OPS = {*ops.OPS, *INPUTS, "weight", "tensor", "all_positions", "attention"}
_OWN_OPS -= {"cache", "adapters", "select_rows", "write_cache", "paged_attention"}  # Each start adds these.


@dataclass
class ExportedGraph:
    """The plan before it is divided among ranks and fused, and what the module gave for the probe."""

    plan: dict[str, Any]  # `Plan.to_data`
    tensors: dict[str, Tensor]
    transposed: list[str]  # Of the weights that are quantized at load, those that are [..., inputs, outputs].
    matches: dict[str, int]
    layer_before: list[str]
    probe: Probe
    expected: dict[str, Tensor] = field(default_factory=dict)  # Logits, by the weights that they were computed with.
    rounding: str | None = None  # The narrower type that those weights were rounded to.
    adapted: list[str] = field(default_factory=list)  # The weights that the trial adapter changes.

    def new_plan(self) -> Plan:
        return Plan.from_data(self.plan, dict(self.tensors))


@dataclass
class ExportedModel:
    dtype: torch.dtype  # That most weights are stored in.
    num_weights: int
    position_axes: int
    max_positions: int | None
    has_vision: bool
    names: dict[str, str]  # Each entry of the state dict, with the first of the names that are tied to it.
    quantization: str | None  # The value of `quantize`, or the method of a checkpoint that came quantized.
    graph: ExportedGraph | None = None  # None in transformers mode.

    def write(self, folder: Path) -> None:
        facts: dict[str, Any] = vars(self) | {"dtype": str(self.dtype).removeprefix("torch.")}
        tensors: dict[str, Tensor] = {}
        if graph := self.graph:
            check_ops(graph.plan)
            steps = [[(s, span.start, span.stop) for s, span in step] for step in graph.probe.steps]
            facts["graph"] = vars(graph) | {"probe": {"token_ids": graph.probe.token_ids, "steps": steps}}
            for group in ("tensors", "expected"):
                tensors |= {f"{group}/{name}": x for name, x in facts["graph"].pop(group).items()}
        (folder / _FACTS).write_text(json.dumps(facts, separators=(",", ":")))
        copies = {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
        save_file(copies, folder / _TENSORS)

    @classmethod
    def read(cls, folder: Folder) -> Self:
        with folder.reading(_TENSORS):
            tensors = load(folder.checked(_TENSORS).read_bytes())
        with folder.reading(_FACTS):
            facts = folder.json(_FACTS)
            if graph := facts["graph"]:
                check_ops(graph["plan"])
                steps = [[(s, range(start, stop)) for s, start, stop in step] for step in graph["probe"]["steps"]]
                graph["probe"] = Probe(
                    graph["probe"]["token_ids"], steps, facts["position_axes"], graph["plan"]["is_two_way"]
                )
                graph |= {"tensors": {}, "expected": {}}
                for key, tensor in tensors.items():
                    group, _, name = key.partition("/")
                    graph[group][name] = tensor
                facts["graph"] = ExportedGraph(**graph)
                facts["graph"].new_plan()
                _check_probe(graph["probe"])
            for name in ("num_weights", "position_axes", "max_positions"):
                if not (isinstance(facts[name], int) and facts[name] > 0) and (name, facts[name]) != _NO_LIMIT:
                    raise ValueError(f"{name} is {facts[name]!r}")
            dtypes = {name: getattr(torch, name) for name in ("float64", "float32", "float16", "bfloat16")}
            return cls(**facts | {"dtype": dtypes[facts["dtype"]]})


def _check_probe(probe: Probe) -> None:
    pieces = [piece for step in probe.steps for piece in step]
    if not pieces or not all(0 <= span.start < span.stop <= len(probe.token_ids[s]) for s, span in pieces):
        raise ValueError("its probe runs over tokens that it does not have")


def check_ops(plan: dict[str, Any]) -> None:
    """A stored plan may only compute: its ops are ours, or PyTorch's own that give a tensor and touch nothing else."""
    for op in {node[0] for node in plan["nodes"]} - _OWN_OPS:
        if re.fullmatch(r"(aten|prims)\.\w+\.\w+", op) and (schema := getattr(ops.function_of(op), "_schema", None)):
            gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
            if gives_tensors and not schema.is_mutable and all("file" not in x.name for x in schema.arguments):
                continue
        raise DeploymentError(f"A stored plan cannot hold the op {op!r}, which is no plain computation.")

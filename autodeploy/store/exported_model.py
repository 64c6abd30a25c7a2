"""Everything that start-up learns from the model's own code, stored so that a later start need not run that code."""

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
from autodeploy.ops.hidden_states import input_width
from autodeploy.ops.sinusoids import long_context_rope
from autodeploy.plan import INPUTS, Plan
from autodeploy.store.folder import MODEL_FILE, Folder
from autodeploy.store.schemas import GraphRecord, ModelRecord, PlanRecord, ProbeRecord
from autodeploy.utils.dtypes import dtype_name

_TENSORS_FILE = "blueprint.safetensors"
# A key in that file is one of these groups, a slash, and a name.
_CONSTANTS_GROUP = "tensors"
_LOGITS_GROUP = "expected"
_SAMPLE_GROUP = "sample"
_SCALES_GROUP = "input_scales"

_OWN_OPS = {*ops.OPS, *INPUTS, "weight", "tensor", "all_positions", "attention", "compressed_attention", "indexer"}
_OWN_OPS -= {"cache", "adapters", "select_rows", "write_cache", "paged_attention"}  # Each start adds these.
_OWN_OPS -= {"paged_compressed_attention", "select_keys", "hidden_output"}


@dataclass
class ExportedGraph:
    """The plan before it is sharded and fused, with the probe and the logits that the model's own code gave for it."""

    plan: dict[str, Any]  # The result of `Plan.to_data`.
    tensors: dict[str, Tensor]  # The plan's constants.
    transposed: list[str]  # Of the weights that are quantized at load, those that are [..., inputs, outputs].
    matches: dict[str, int]  # The number of matches of each pass that has run.
    layer_before: list[str]  # One layer as text, before the passes.
    probe: Probe
    expected: dict[str, Tensor] = field(default_factory=dict)  # Logits, by the weights that they were computed with.
    rounding: str | None = None  # The narrower dtype that those weights were rounded to.
    adapted: list[str] = field(default_factory=list)  # The weights that verification's test adapter changes.
    # These two are filled when the weights are quantized at load.
    sample: dict[str, Tensor] = field(default_factory=dict)  # A text, with the float model's likeliest tokens.
    input_scales: dict[str, Tensor] = field(default_factory=dict)  # By weight. With them it can be quantized again.

    def new_plan(self) -> Plan:
        """Returns a copy of the plan, which passes may rewrite."""
        return Plan.from_data(self.plan, dict(self.tensors))


@dataclass
class ExportedModel:
    """The facts about a model that the loader needs, and its graph if it has one."""

    dtype: torch.dtype  # The dtype that most weights are stored in.
    num_weights: int
    position_axes: int
    max_positions: int | None
    has_vision: bool
    names: dict[str, str]  # Each entry of the state dict, with the first of the names that are tied to it.
    quantization: str | None  # The value of `quantize`, or the method of a checkpoint that came quantized.
    graph: ExportedGraph | None = None  # None in transformers mode.

    def write(self, folder: Path) -> None:
        """Writes `blueprint.json` and `blueprint.safetensors`.

        Args:
            folder: An existing folder.

        Raises:
            DeploymentError: The plan has an op that a stored plan may not hold.
        """
        record = ModelRecord(
            dtype=dtype_name(self.dtype),  # type: ignore[arg-type]
            num_weights=self.num_weights,
            position_axes=self.position_axes,
            max_positions=self.max_positions,
            has_vision=self.has_vision,
            names=self.names,
            quantization=self.quantization,
            graph=_graph_to_record(self.graph) if self.graph else None,
        )
        # Pydantic's own encoder would write an infinite argument of an op as null.
        (folder / MODEL_FILE).write_text(json.dumps(record.model_dump(), separators=(",", ":")))
        save_file(_tensors_to_store(self.graph), folder / _TENSORS_FILE)

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Reads what `write` wrote.

        Args:
            folder: An artifact, or an entry of the compile cache.

        Raises:
            CheckpointError: One of the two files is damaged.
        """
        with folder.reading(_TENSORS_FILE):
            tensors = load(folder.checked(_TENSORS_FILE).read_bytes())
        with folder.reading(MODEL_FILE):
            record = ModelRecord.model_validate(folder.json(MODEL_FILE))
            graph = None
            if record.graph:
                graph = _graph_from_record(record.graph, tensors, record.position_axes)
        return cls(
            dtype=getattr(torch, record.dtype),
            num_weights=record.num_weights,
            position_axes=record.position_axes,
            max_positions=record.max_positions,
            has_vision=record.has_vision,
            names=record.names,
            quantization=record.quantization,
            graph=graph,
        )


def _graph_to_record(graph: ExportedGraph) -> GraphRecord:
    plan = PlanRecord.model_validate(graph.plan)
    _check_ops(plan)
    steps = []
    for step in graph.probe.steps:
        steps.append([(sequence, span.start, span.stop) for sequence, span in step])
    return GraphRecord(
        plan=plan,
        transposed=graph.transposed,
        matches=graph.matches,
        layer_before=graph.layer_before,
        probe=ProbeRecord(token_ids=graph.probe.token_ids, steps=steps),
        rounding=graph.rounding,
        adapted=graph.adapted,
    )


def _tensors_to_store(graph: ExportedGraph | None) -> dict[str, Tensor]:
    if graph is None:
        return {}
    copies = {}
    groups = {
        _CONSTANTS_GROUP: graph.tensors,
        _LOGITS_GROUP: graph.expected,
        _SAMPLE_GROUP: graph.sample,
        _SCALES_GROUP: graph.input_scales,
    }
    for group, tensors in groups.items():
        for name, tensor in tensors.items():
            copies[f"{group}/{name}"] = tensor.detach().clone(memory_format=torch.contiguous_format)
    return copies


def _graph_from_record(record: GraphRecord, tensors: dict[str, Tensor], position_axes: int) -> ExportedGraph:
    _check_ops(record.plan)
    steps = []
    for step in record.probe.steps:
        steps.append([(sequence, range(start, stop)) for sequence, start, stop in step])
    groups: dict[str, dict[str, Tensor]] = {
        _CONSTANTS_GROUP: {},
        _LOGITS_GROUP: {},
        _SAMPLE_GROUP: {},
        _SCALES_GROUP: {},
    }
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    graph = ExportedGraph(
        plan=dict(record.plan) | record.plan.model_dump(exclude={"nodes"}),  # The nodes are plain data already.
        tensors=groups[_CONSTANTS_GROUP],
        transposed=record.transposed,
        matches=record.matches,
        layer_before=record.layer_before,
        probe=Probe(record.probe.token_ids, steps, position_axes, record.plan.is_two_way),
        expected=groups[_LOGITS_GROUP],
        rounding=record.rounding,
        adapted=record.adapted,
        sample=groups[_SAMPLE_GROUP],
        input_scales=groups[_SCALES_GROUP],
    )
    plan = graph.new_plan()  # It raises if a node is malformed, or refers to one that does not exist.
    graph.probe.rope = long_context_rope(plan)
    graph.probe.has_token_types = plan.takes_token_types
    graph.probe.hidden_input_width = input_width(plan.runtime_nodes())
    return graph


def _check_ops(plan: PlanRecord) -> None:
    """Rejects a plan that could do anything but compute, because stored data must run no code."""
    for op in {node[0] for node in plan.nodes}:
        if op not in _OWN_OPS and not _is_pure_pytorch_op(op):
            raise DeploymentError(f"A stored plan cannot hold the op {op!r}, which is no plain computation.")


def _is_pure_pytorch_op(op: str) -> bool:
    """Whether this is one of PyTorch's own ops that returns a tensor and touches nothing else."""
    if not re.fullmatch(r"(aten|prims)\.\w+\.\w+", op):
        return False
    schema = getattr(ops.function_of(op), "_schema", None)
    if not schema:
        return False
    returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    names_a_file = any("file" in argument.name for argument in schema.arguments)
    return returns_tensors and not schema.is_mutable and not names_a_file

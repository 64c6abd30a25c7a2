"""The stages of graph mode that compile: `export` turns the module into a graph, and `shard` into a plan per rank."""

import threading
from collections.abc import Sequence
from dataclasses import replace

from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.errors import DeploymentError, OptionError
from autodeploy.factories import ExportInfo
from autodeploy.factories.model_source import ModelSource
from autodeploy.graph import hidden_states, pipeline
from autodeploy.graph.passes import weight_targets
from autodeploy.graph.printer import list_one_layer
from autodeploy.graph.probe import Probe, make_bidirectional_probe, make_probe
from autodeploy.loader import sizing
from autodeploy.ops.hidden_states import input_width
from autodeploy.ops.sinusoids import long_context_rope
from autodeploy.plan import Plan
from autodeploy.store.exported_model import ExportedGraph, ExportedModel
from autodeploy.worker.tp_group import TensorParallelGroup

export_lock = threading.Lock()  # torch.export changes the state of the whole process.


def export(args: LlmArgs, source: ModelSource, tp_group: TensorParallelGroup, report: Report) -> ExportedModel:
    """Returns the model with its graph in canonical ops. An artifact or the compile cache has that graph already.

    Raises:
        DeploymentError: The model cannot be captured, or its graph cannot be served.
    """
    if source.exported.graph:
        return source.exported
    if source.known_graph:
        return replace(source.exported, graph=source.known_graph)
    if source.factory.is_artifact:
        raise DeploymentError("the artifact was built in transformers mode")
    from autodeploy.graph.export.capture import capture  # It imports the models of transformers, which takes seconds.
    from autodeploy.graph.export.deepstack import with_deepstack

    module = source.model.module
    info = source.export_info
    forward = info.forward
    embedding = info.embedding
    if embedding and info.vision and info.vision.deepstack_layers:
        forward, embedding = with_deepstack(forward, embedding, info.vision.deepstack_layers)
    with report.stage("capture"), export_lock, tp_group.watching(module):
        plan = capture(module, forward, embedding, info.position_axes, info.is_two_way, info.takes_token_types)
    plan.is_two_way = info.is_two_way
    if info.takes_hidden_states:
        hidden_states.take_as_input(plan)
    layer_before = list_one_layer(plan)
    with report.stage("passes"):
        matches = pipeline.canonicalize(plan, _disabled_passes(args))
        transposed = _mark_quantized_weights(args, source, plan)
    _check_servable(plan, info, only_embeds=bool(source.factory.pooling))
    graph = ExportedGraph(
        plan=plan.to_data(),
        tensors=plan.used_tensors(),
        transposed=sorted(transposed),
        matches=matches,
        layer_before=layer_before,
        probe=replace(_make_probe(plan, info), hidden_input_width=input_width(plan.runtime_nodes())),
    )
    return replace(source.exported, graph=graph)


def shard(
    args: LlmArgs, exported: ExportedModel, tp_size: int, report: Report, layer_ids: Sequence[int] = ()
) -> pipeline.ShardedPlans:
    """Splits the exported graph over `tp_size` ranks, and runs the remaining passes on each rank's plan.

    The plans also give the hidden states of `layer_ids`.
    """
    graph = exported.graph
    assert graph
    disabled = _disabled_passes(args)
    for name in disabled:
        if graph.matches.get(name):
            raise OptionError(f"transforms cannot turn {name} off in an artifact. Give it when you build one.")
    with report.stage("passes"):
        plan = graph.new_plan()
        if layer_ids:
            hidden_states.add_outputs(plan, layer_ids)
        sharded = pipeline.specialize(plan, disabled, tp_size, args.enable_lora)
    report.matches = graph.matches | sharded.matches
    report.sharded = sharded.sharded
    report.replicated = sharded.replicated
    report.layer_before = graph.layer_before
    report.layer_after = list_one_layer(sharded.plans[0])
    return sharded


def _disabled_passes(args: LlmArgs) -> list[str]:
    return [name for name, options in args.transforms.items() if not options.get("enabled", True)]


def _mark_quantized_weights(args: LlmArgs, source: ModelSource, plan: Plan) -> set[str]:
    """Names the quantized weights in the plan. Returns those that are quantized at load and stored transposed."""
    plan.coded = dict(source.model.kinds)  # Those that the checkpoint holds quantized.
    if plan.coded or not source.exported.quantization:
        return set()
    if args.quantize not in ("int8", "int4"):
        raise OptionError(f"{args.model!r} says that it is quantized, but its factory names no such weight.")
    pooling = source.factory.pooling
    head = None if pooling and not pooling.head else plan.head
    kind = "int4_nl" if args.quantize == "int4" else "int8"
    transposed = weight_targets.choose_quantized(plan, kind, head)
    if not plan.coded:
        raise OptionError(f"{args.model!r} has no matrix that can be quantized. Leave quantize unset.")
    return transposed


def _check_servable(plan: Plan, info: ExportInfo, only_embeds: bool) -> None:
    if only_embeds:
        if plan.max_positions and info.max_positions and plan.max_positions < info.max_positions:
            # Texts would be truncated earlier than the model's own code does it.
            raise DeploymentError(
                f"its graph holds for only {plan.max_positions} of its {info.max_positions} positions"
            )
    elif plan.vocab_size and plan.vocab_size < plan.output.width:
        raise DeploymentError(
            f"it gives {plan.output.width} logits but has embeddings for only {plan.vocab_size} tokens"
        )


def _make_probe(plan: Plan, info: ExportInfo) -> Probe:
    """Returns the token sequences that the graph will be verified on."""
    vocab_size = plan.vocab_size or plan.output.width
    max_seq_len = min(limit for limit in (info.max_positions, plan.max_positions, sizing.DEFAULT_SEQ_LEN) if limit)
    if plan.is_two_way:
        return replace(make_bidirectional_probe(vocab_size, max_seq_len), has_token_types=plan.takes_token_types)
    windows = [node["window"] for node in plan.runtime_nodes() if node.op == "attention"]
    windows += [node.width for node in plan.runtime_nodes() if node.op == "indexer"]
    for node in plan.runtime_nodes():
        if node.op == "compressed_attention":
            windows += [node["recent"], node["group"]]
    rope = long_context_rope(plan)
    if rope is None:
        return make_probe(vocab_size, max_seq_len, info.position_axes, windows)
    probe = make_probe(vocab_size, min(max_seq_len, rope.original_length - 1), info.position_axes, windows)
    return replace(probe, rope=rope)

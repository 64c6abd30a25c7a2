"""From the module to a plan for each rank. An artifact or the cache saves the first half."""

import math
import threading

from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.errors import DeploymentError, OptionError
from autodeploy.factories.weight_source import WeightSource
from autodeploy.graph import pipeline
from autodeploy.graph import probe as verify
from autodeploy.graph.passes import weight_targets
from autodeploy.graph.printer import list_one_layer
from autodeploy.loader import sizing
from autodeploy.store.exported_model import ExportedGraph
from autodeploy.worker.tp_group import TensorParallelGroup

_tracing = threading.Lock()  # torch.export changes the state of the whole process.


def make_plans(
    args: LlmArgs, source: WeightSource, tp_group: TensorParallelGroup, report: Report
) -> pipeline.ShardedPlans:
    skipped = [name for name, options in args.transforms.items() if not options.get("enabled", True)]
    graph = source.blueprint.graph = source.blueprint.graph or _make_graph(args, source, tp_group, skipped, report)
    if done := [name for name in skipped if graph.matches.get(name)]:
        raise OptionError(f"transforms cannot turn {done[0]} off in an artifact. Give it when you build one.")
    with report.stage("passes"):
        split = pipeline.specialize(graph.new_plan(), skipped, tp_group.size, args.enable_lora)
    report.matches = graph.matches | split.matches
    report.sharded = split.sharded
    report.replicated = split.replicated
    report.layer_before = graph.layer_before
    report.layer_after = list_one_layer(split.plans[0])
    return split


def _make_graph(
    args: LlmArgs, source: WeightSource, tp_group: TensorParallelGroup, skipped: list[str], report: Report
) -> ExportedGraph:
    if source.factory.blueprint:
        raise DeploymentError("the artifact was built in transformers mode")
    from autodeploy.graph.export.capture import capture  # It imports the models of transformers, which takes seconds.

    model = source.model
    info = source.info
    with report.stage("capture"), _tracing, tp_group.watching(model.module):
        plan = capture(model.module, info.forward, info.embedding, info.position_axes)
    plan.is_two_way = info.is_two_way
    layer_before = list_one_layer(plan)
    transposed = set[str]()
    with report.stage("passes"):
        matches = pipeline.canonicalize(plan, skipped)
        plan.coded = dict(model.kinds)
        if source.blueprint.quantization and not model.kinds:
            if args.quantize not in ("int8", "int4"):
                raise OptionError(f"{args.model!r} says that it is quantized, but its factory names no such weight.")
            transposed = weight_targets.choose_quantized(
                plan, args.quantize, None if source.factory.pooling else plan.head
            )
            if not plan.coded:
                raise OptionError(f"{args.model!r} has no matrix that can be quantized. Leave quantize unset.")
    if (size := plan.vocab_size or plan.output.width) < plan.output.width and not source.factory.pooling:
        raise DeploymentError(f"it gives {plan.output.width} logits but has embeddings for only {size} tokens")
    if source.factory.pooling and (plan.max_positions or math.inf) < (info.max_positions or 0):  # Texts would be cut.
        raise DeploymentError(f"its graph holds for only {plan.max_positions} of its {info.max_positions} positions")
    longest = min(filter(None, (info.max_positions, plan.max_positions, sizing.DEFAULT_SEQ_LEN)))
    windows = [node["window"] for node in plan.runtime_nodes() if node.op == "attention"]
    probe = verify.make_probe(size, longest, info.position_axes, windows)
    probe = verify.make_bidirectional_probe(size, longest) if plan.is_two_way else probe
    return ExportedGraph(plan.to_data(), plan.used_tensors(), sorted(transposed), matches, layer_before, probe)

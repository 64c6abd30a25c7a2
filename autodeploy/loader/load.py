"""The way of a model: from a factory to a verified program, in graph mode or else on the model's own code."""

import logging
from collections.abc import Callable

import torch

from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.multimodal.support import MultimodalSupport
from autodeploy.errors import CheckpointError, OptionError
from autodeploy.factories import ModelFactory
from autodeploy.factories.artifact import ArtifactFactory
from autodeploy.factories.weight_source import WeightSource
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader import graph_mode, sizing
from autodeploy.loader.compile_cache import CompileCacheEntry
from autodeploy.loader.draft_model import deploy_with_drafts
from autodeploy.loader.verification.multimodal import example_for
from autodeploy.platforms import choose_platform
from autodeploy.worker.tp_group import TensorParallelGroup

logger = logging.getLogger(__name__)


@torch.no_grad()
def load_model(
    args: LlmArgs,
    factory: ModelFactory,
    make_example: Callable[[], Processed] | None = None,
    tp_group: TensorParallelGroup | None = None,
) -> LoadedModel:
    """Loads and verifies a model, with its draft model if it has one."""
    tp_group = tp_group or TensorParallelGroup.alone(args)
    loaded_model = deploy_with_drafts(args, factory, make_example, tp_group, _load_one)
    for note in loaded_model.notes:
        logger.log(note.level, note.text)
    return loaded_model


def _load_one(
    args: LlmArgs,
    factory: ModelFactory,
    make_example: Callable[[], Processed] | None = None,
    tp_group: TensorParallelGroup | None = None,
) -> LoadedModel:
    """Images are taken only with `make_example`, which gives the prompt that they are verified on."""
    tp_group = tp_group or TensorParallelGroup.alone(args)
    report = Report(args.model)
    cache = CompileCacheEntry(args, factory)
    if factory.pooling and args.speculative_config:
        raise OptionError(f"{args.model!r} only embeds, so speculative_config can have no effect. Leave it unset.")
    with report.stage("build"):
        if isinstance(factory, ArtifactFactory):
            _quantization(args, factory)
            factory.weights.check()
            report.origin = "artifact"
            source = WeightSource(factory, None, factory.blueprint, factory.weights)
        elif recalled := cache.recall():
            report.origin = "cache"
            source = recalled
        else:
            source = WeightSource(factory, _quantization(args, factory))
    blueprint = source.blueprint
    target = choose_platform(args, blueprint.dtype, factory.get_cache_config_updates(), tp_group.places[0])
    runs_module = not blueprint.graph or blueprint.has_vision
    sizing.wanted_seq_len(args, blueprint.max_positions)  # Fails before the slow part.
    tp_group.open(args, target, factory, blueprint.dtype)

    reason = None
    example = example_for(args.model, make_example if blueprint.has_vision else None)
    has_no_graph = args.mode == "auto" and factory.blueprint and not blueprint.graph and tp_group.size == 1
    try:
        loaded_model = (
            None
            if args.mode == "transformers" or has_no_graph
            else graph_mode.deploy(args, tp_group, source, example, report)
        )
    except graph_mode.NoGraphError as error:
        tp_group.control.check()  # The loss of a rank explains whatever follows it.
        if report.origin == "cache":
            is_gone = cache.discard(error)
            if tp_group.size == 1:  # Workers cannot start over.
                return _load_one(
                    args if is_gone else args.model_copy(update={"cache_max_gb": 0}), factory, make_example, tp_group
                )
        if report.origin == "artifact" and blueprint.graph:
            error.args = (f"{error} If the artifact is damaged, copy or build it again.",)
        if args.mode == "graph" or (report.origin != "capture" and blueprint.graph):
            raise
        loaded_model = None
        reason = error.reason
        logger.debug("Graph mode failed.", exc_info=True)
    if not loaded_model:
        loaded_model = _deploy_module(
            args, tp_group, source, example, Report(args.model, "transformers", reason), report
        )
    elif report.origin == "capture":
        with report.stage("store"):
            cache.keep(source, report)
    if factory.pooling and not factory.pooling.takes(loaded_model.hidden_size or 0):
        loaded_model.program.close()
        raise CheckpointError(f"The dense layers of {args.model!r} do not fit its pooling. Check its modules.json.")
    source.release()
    target.release(runs_module)
    loaded_model.source = source
    return loaded_model


def _quantization(args: LlmArgs, factory: ModelFactory) -> str | None:
    config = {} if args.skip_loading_weights else factory.get_quant_config()
    method = str(config.get("quant_method", "an unknown method")) if config else None
    if args.quantize in (None, method):
        return method
    if method:
        raise OptionError(f"{args.model!r} is already quantized ({method}), so leave quantize={args.quantize!r} unset.")
    if args.quantize == "gptq":
        raise OptionError(
            f'quantize="gptq" needs a GPTQ checkpoint, and {args.model!r} holds floats. Use "int8" or "int4".'
        )
    if factory.blueprint:
        raise OptionError(f"quantize cannot change the artifact {args.model!r}. Give it when you build one.")
    return args.quantize


def _deploy_module(
    args: LlmArgs,
    tp_group: TensorParallelGroup,
    source: WeightSource,
    example: Processed | MultimodalSupport,
    report: Report,
    tried: Report,
) -> LoadedModel:
    """`tried` is the report of the attempt at a graph."""
    from autodeploy.loader import transformers_mode  # It imports the models of transformers, which takes seconds.

    reason = report.fallback_reason
    blueprint = source.blueprint
    if tp_group.size > 1:
        raise OptionError(
            f"{args.model!r} cannot run in graph mode: {reason}. Only a graph can be split over {tp_group.size} ranks."
            " Pass world_size=1; data_parallel_size works in either mode."
        )
    target = choose_platform(args, blueprint.dtype, source.factory.get_cache_config_updates(), tp_group.places[0])
    cause = f"{args.model!r} cannot run in graph mode: {reason}. " if reason else ""
    if options := ", ".join(transformers_mode.unmet_options(args, target)):
        raise OptionError(f'{cause}mode="transformers" cannot honour {options}. Leave that unset.')
    if method := blueprint.quantization:
        raise OptionError(
            f'{cause}mode="transformers" cannot run quantized weights ({method}). Use a float checkpoint.'
        )
    if reason:
        logger.warning("%r falls back to its own code, which is slower than graph mode: %s.", args.model, reason)
    blueprint.graph = None
    source.rounding = target.weight_dtype
    source.release()  # Tracing may have left marks on the module, so a new one is built.
    target.release()
    report.seconds = tried.seconds
    report.origin = tried.origin
    loaded_model = transformers_mode.deploy(args, target, source.factory, blueprint.num_weights, example, report)
    report.ranks = [target.rank_report(loaded_model.program)]
    return loaded_model

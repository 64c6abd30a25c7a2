"""The first stage of start-up: opens the model from wherever saves the most work."""

from pathlib import Path

from autodeploy.config.llm_args import LlmArgs
from autodeploy.errors import CheckpointError, OptionError
from autodeploy.factories import ModelFactory, ModelFactoryRegistry, model_kinds
from autodeploy.factories.model_source import ArtifactSource, CheckpointSource, ModelSource
from autodeploy.loader import draft_head, sizing, speculation
from autodeploy.loader.compile_cache import CompileCacheEntry
from autodeploy.store import hub
from autodeploy.utils.packages import top_package


def fetch_checkpoint(args: LlmArgs, factory: ModelFactory) -> None:
    """Makes the checkpoint's files local. Options that its config rules out are rejected before weights download."""
    check_before_download(args)
    factory.prefetch_checkpoint()


def check_before_download(args: LlmArgs) -> None:
    """Runs the checks of start-up that need only the small files, if the weights have yet to be downloaded."""
    if args.skip_loading_weights or not _has_builtin_factory(args) or not hub.needs_download(args.model, args.revision):
        return
    # The real factory of a vision-language model is chosen by its weights, so creating it would download them.
    factory = args.model_copy(update={"skip_loading_weights": True}).create_factory()
    (info,) = factory.get_export_infos(factory.build_model("meta"))
    sizing.wanted_seq_len(args, info.max_positions)
    _resolve_quantization(args, factory)
    speculation.check_generates(args, factory)  # Also reads an embedding model's modules, which may be unsupported.
    if not args.skip_tokenizer_init and isinstance(args.tokenizer, str | None):
        try:
            factory.init_tokenizer()
        except CheckpointError:
            model_kinds.check_format(args.model, Path(factory.model))  # Some formats have no tokenizer files.
            raise
    if args.speculative_config and args.speculative_config.has_draft_head:
        draft_head.check_configs(args, factory)
    elif args.speculative_config:
        speculation.open_draft_model(args, factory)


def _has_builtin_factory(args: LlmArgs) -> bool:
    if args.model_factory == "auto":
        return True
    return top_package(ModelFactoryRegistry.get(args.model_factory).__module__) == "autodeploy"


def open_model(args: LlmArgs, factory: ModelFactory, cache: CompileCacheEntry) -> ModelSource:
    """Opens an artifact, or else the model's entry in the compile cache, or else its checkpoint."""
    if factory.is_artifact:
        _resolve_quantization(args, factory)  # Only to reject a `quantize` that the artifact was not built with.
        return ArtifactSource(factory)
    cached = cache.load()
    if cached:
        return cached
    source = CheckpointSource(factory, _resolve_quantization(args, factory))
    if args.tensor_parallel_size == 1:  # If that graph fails the model is traced, and workers cannot start over.
        source.known_graph = cache.find_graph(source)
    return source


def _resolve_quantization(args: LlmArgs, factory: ModelFactory) -> str | None:
    """Returns the method that the checkpoint came quantized with, or else the option `quantize`."""
    config = {} if args.skip_loading_weights else factory.get_quant_config()
    if args.calibration_text is not None and (config or factory.is_artifact):
        raise OptionError(f"calibration_text needs a checkpoint in floats, which {args.model!r} is not.")
    if config:
        method = str(config.get("quant_method", "an unknown method"))
        if args.quantize not in (None, method):
            raise OptionError(
                f"{args.model!r} is already quantized ({method}), so leave quantize={args.quantize!r} unset."
            )
        return method
    if args.quantize == "gptq":
        raise OptionError(
            f'quantize="gptq" needs a GPTQ checkpoint, and {args.model!r} holds floats. Use "int8" or "int4".'
        )
    if args.quantize and factory.is_artifact:
        raise OptionError(f"quantize cannot change the artifact {args.model!r}. Give it when you build one.")
    return args.quantize

"""The first stage of start-up: opens the model from wherever saves the most work."""

from autodeploy.config.llm_args import LlmArgs
from autodeploy.errors import OptionError
from autodeploy.factories import AutoModelForCausalLMFactory, ModelFactory
from autodeploy.factories.model_source import ArtifactSource, CheckpointSource, ModelSource
from autodeploy.loader import sizing
from autodeploy.loader.compile_cache import CompileCacheEntry


def fetch_checkpoint(args: LlmArgs, factory: ModelFactory) -> None:
    """Makes the checkpoint's files local. Options that its config rules out are rejected before weights download."""
    if isinstance(factory, AutoModelForCausalLMFactory) and factory.is_builtin and factory.needs_download:
        _resolve_quantization(args, factory)
        (info,) = factory.get_export_infos(factory.build_model("meta"))
        sizing.wanted_seq_len(args, info.max_positions)
    factory.prefetch_checkpoint()


def open_model(args: LlmArgs, factory: ModelFactory, cache: CompileCacheEntry) -> ModelSource:
    """Opens an artifact, or else the model's entry in the compile cache, or else its checkpoint."""
    if factory.is_artifact:
        _resolve_quantization(args, factory)  # Only to reject a `quantize` that the artifact was not built with.
        return ArtifactSource(factory)
    cached = cache.load()
    if cached:
        return cached
    return CheckpointSource(factory, _resolve_quantization(args, factory))


def _resolve_quantization(args: LlmArgs, factory: ModelFactory) -> str | None:
    """Returns the method that the checkpoint came quantized with, or else the option `quantize`."""
    config = {} if args.skip_loading_weights else factory.get_quant_config()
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

"""One model's entry in the compile cache: what an earlier start has learnt about it, and the key that it is under."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import autodeploy
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.errors import CheckpointError
from autodeploy.factories import ModelFactory
from autodeploy.factories.draft_head import DraftHeadFactory
from autodeploy.factories.model_source import CachedSource, ModelSource
from autodeploy.factories.weight_source import WeightSource
from autodeploy.graph import passes
from autodeploy.loader.code_stamps import has_code_changed, source_files, stamp_code
from autodeploy.quantization.quantized_weight import BITS
from autodeploy.store import gguf_files, hub
from autodeploy.store.cache import CompileCache, key_of
from autodeploy.store.exported_model import ExportedGraph, ExportedModel
from autodeploy.store.folder import FORMAT, Folder
from autodeploy.store.weights import StoredWeights, write_weights
from autodeploy.utils.files import stamp
from autodeploy.utils.packages import top_package

logger = logging.getLogger(__name__)

_ORIGINS = "origins.json"  # Where the entry's code and weights came from.
_ORIGIN_FIELDS = {"_name_or_path", "transformers_version"}  # Of a config. They say where it came from.


class CompileCacheEntry:
    """The place in the compile cache for one model with one set of options.

    If the cache is off or the model cannot be cached, it finds nothing and stores nothing.
    """

    def __init__(self, args: LlmArgs, factory: ModelFactory, enabled: bool = True) -> None:
        self._args = args
        self._model = args.model
        self._factory = factory
        self._cache = CompileCache(args.cache_dir, args.cache_max_gb * 1e9)
        self._key = cache_key(args, factory) if enabled and factory.is_cacheable else None
        self._architecture: str | None = None

    def tokenizer_class(self) -> str | None:
        """Returns the name of the tokenizer's class in transformers, if an earlier start has stored it."""
        with suppress(CheckpointError):
            folder = self._open()
            if folder:
                return folder.json(_ORIGINS)["tokenizer_class"]
        return None

    def code_stamps(self) -> dict[str, Any] | None:
        """Returns what `stamp_code` gave for the cached model, or None if it is not cached."""
        with suppress(CheckpointError):
            folder = self._open()
            if folder:
                return folder.json(_ORIGINS)["code"]
        return None

    def load(self) -> CachedSource | None:
        """Returns the cached model, or None if the entry is missing or out of date. A damaged entry is removed."""
        try:
            folder = self._open()
            if not folder:
                return None
            with folder.reading(_ORIGINS):
                origins = folder.json(_ORIGINS)
                if has_code_changed(origins["code"]):
                    return None
                checkpoint = Path(self._factory.model)
                locations = {name: (checkpoint / file, key) for name, (file, key) in origins["places"].items()}
            stored = StoredWeights(folder)
            stored.check()
            return CachedSource(self._factory, ExportedModel.read(folder), stored, locations)
        except CheckpointError as error:
            self.discard(error)
            return None

    def find_graph(self, source: ModelSource) -> ExportedGraph | None:
        """Returns the graph of any cached model that differs from this one only in the values of its weights."""
        architecture = self._architecture_of(source)
        if not architecture:
            return None
        for entry in reversed(self._cache.entries()):
            if entry.manifest.get("architecture") != architecture:
                continue
            with suppress(CheckpointError):
                graph = ExportedModel.read(Folder(entry.path)).graph
                if graph:
                    return replace(graph, expected={}, rounding=None, adapted=[], sample={}, input_scales={})
        return None

    def discard(self, cause: Exception) -> bool:
        """Removes a bad entry, with a warning. Returns whether it is gone."""
        assert self._key
        logger.warning("The compile cache's entry for %r is of no use, and is built again.", self._model)
        logger.debug("The cache entry failed.", exc_info=cause)
        return self._cache.discard(self._key)

    def store(self, weights: WeightSource, report: Report) -> StoredWeights | None:
        """Stores a verified graph, with the weights that were quantized at load if those are kept.

        Returns:
            Those weights as they are now stored, or None if the model was not cached.
        """
        if not self._key:
            return None
        model = weights.model_source.model
        code = stamp_code(model.module)
        if code is None:
            return None
        quantized_at_load = [
            name for name in weights.quant_types if name not in model.kinds and weights.keeps_quantized
        ]
        checkpoint = Path(self._factory.model)
        origins = {
            "code": code,
            "places": {name: (str(path.relative_to(checkpoint)), key) for name, (path, key) in model.places.items()},
            "tokenizer_class": self._factory.tokenizer_class,
        }

        def write(folder: Path) -> None:
            weights.exported.write(folder)
            write_weights(folder, ((name, weights.read(name)) for name in quantized_at_load))
            (folder / _ORIGINS).write_text(json.dumps(origins))

        state_dict = model.module.state_dict()
        num_bytes = sum(state_dict[name].numel() * BITS[weights.quant_types[name]] // 8 for name in quantized_at_load)
        manifest = manifest_of(weights, report) | {"architecture": self._architecture_of(weights.model_source)}
        self._cache.add(self._key, manifest, write, num_bytes)
        with suppress(CheckpointError):
            folder = self._open()
            if folder:
                return StoredWeights(folder)
        return None

    def _architecture_of(self, source: ModelSource) -> str | None:
        if self._key and not self._architecture:
            self._architecture = _architecture_key(self._args, source)
        return self._architecture

    def _open(self) -> Folder | None:
        if not self._key:
            return None
        return self._cache.open(self._key)


def manifest_of(weights: WeightSource, report: Report) -> dict[str, Any]:
    """Returns what a cache entry or an artifact records about its model and about how that was verified."""
    return {
        "model": report.model,
        "revision": weights.factory.source_revision,
        "quantization": weights.exported.quantization,
        "verification": {
            "mode": report.mode,
            "fallback_reason": report.fallback_reason,
            "backend": report.backend,
            "kernels": report.kernels,
            "max_logprob_error": report.max_logprob_error,
            "quantization_error": report.quantization_error,
        },
    }


def cache_key(args: LlmArgs, factory: ModelFactory, **further: Any) -> str | None:
    """Returns a hash of all that shapes the graph and the weights, and of any further plain data.

    It is None if nothing is to be cached, or if some of that cannot be hashed: the code of a user's factory or pass, or
    an object in the options.
    """
    if not args.cache_max_gb or args.mode == "transformers" or args.calibration_text is not None:
        return None
    has_users_pass = any(top_package(function.__module__) != "autodeploy" for function in passes.PASSES)
    if not (factory.is_cacheable or factory.is_artifact) or has_users_pass:
        return None
    files = _files_of(Path(factory.model))
    if isinstance(factory, DraftHeadFactory):
        files += _files_of(Path(factory.target.model))
    drafts = args.speculative_config
    if drafts and drafts.has_draft_head:  # The entry then holds the hidden states that are verified.
        further["draft_head"] = drafts.model_dump(
            include={"decoding_type", "speculative_model", "eagle3_layers_to_capture"}
        )
    return _hash(args, factory, {"files": {str(path): stamp(path) for path in files}} | further)


def _files_of(checkpoint: Path) -> list[Path]:
    if checkpoint.is_file():
        return gguf_files.parts_of(checkpoint)
    folder = checkpoint.resolve()
    return [path for path in folder.iterdir() if path.is_file()] + hub.nested_weight_files(folder)


def _architecture_key(args: LlmArgs, source: ModelSource) -> str | None:
    """Returns a hash of all that shapes the graph of a model that has been built. No weight's value does."""
    module: Any = source.model.module
    factory: Any = source.factory
    code = stamp_code(module)
    if code is None or isinstance(factory, DraftHeadFactory):
        return None
    config = factory.config.to_dict()
    info = source.export_info
    architecture = {
        "config": repr({name: config[name] for name in sorted(config.keys() - _ORIGIN_FIELDS)}),
        "model_code": code,
        "modules": repr(module),
        "weights": {name: f"{weight.shape} {weight.dtype}" for name, weight in module.state_dict().items()},
        "ties": source.exported.names,
        "quantized": source.model.kinds,
        "call": [info.position_axes, info.max_positions, info.is_two_way, bool(info.vision), bool(factory.pooling)],
    }
    return _hash(args, factory, architecture)


def _hash(args: LlmArgs, factory: ModelFactory, further: dict[str, Any]) -> str | None:
    """Hashes some plain data together with the code and the options. It is None if an option holds an object."""
    inputs = {
        "format": FORMAT,
        "libraries": [torch.__version__, version("transformers"), autodeploy.__version__],
        "code": [stamp(path) for path in source_files()],
        "passes": [function.__name__ for function in passes.PASSES],
        "factory": type(factory).__name__,
        "on_gpu": args.device != "cpu" and torch.cuda.is_available(),
        "model_kwargs": args.model_kwargs,
        "skip_loading_weights": args.skip_loading_weights,
        "trust_remote_code": args.trust_remote_code,
        "dtype": args.dtype,
        "quantize": args.quantize,
        "enable_lora": args.enable_lora,
        "transforms": args.transforms,
    }
    return key_of(inputs | further)

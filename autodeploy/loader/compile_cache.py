"""Finds what an earlier start has learnt about the same model, and keeps what this one learns."""

import hashlib
import json
import logging
import os
import sys
from abc import ABCMeta
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

import autodeploy
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.errors import CheckpointError
from autodeploy.factories import ModelFactory
from autodeploy.factories.weight_source import WeightSource, stamp
from autodeploy.graph import passes
from autodeploy.quantization.quantized_weight import BITS
from autodeploy.store.cache import KEY_LENGTH, CompileCache
from autodeploy.store.exported_model import ExportedModel
from autodeploy.store.folder import FORMAT
from autodeploy.store.weights import StoredWeights, write_weights

logger = logging.getLogger(__name__)

_ORIGINS = "origins.json"
# Remote code is in the checkpoint's folder, and so in the key.
_LIBRARIES = {"torch", "transformers", "transformers_modules", "huggingface_hub", "accelerate", "kernels"}
_LIBRARIES |= {"numpy", "typing_extensions", *sys.stdlib_module_names}
_MODEL_CODE = ("transformers.models.", "transformers_modules.", "torch.nn.modules.")


class CompileCacheEntry:
    """The place in the cache for one model with one set of options."""

    def __init__(self, args: LlmArgs, factory: ModelFactory) -> None:
        self._args = args
        self._factory = factory
        self._cache = CompileCache(args.cache_dir, args.cache_max_gb * 1e9)
        self._key = _key(args, factory) if args.cache_max_gb and args.mode != "transformers" else None

    def tokenizer_class(self) -> str | None:
        with suppress(CheckpointError):
            if self._key and (folder := self._cache.open(self._key)):
                return folder.json(_ORIGINS)["tokenizer_class"]
        return None

    def recall(self) -> WeightSource | None:
        try:
            if not (self._key and (folder := self._cache.open(self._key))):
                return None
            with folder.reading(_ORIGINS):
                origins = folder.json(_ORIGINS)
                if _is_patched(origins["code"]) or any(stamp(path) != old for path, old in origins["code"].values()):
                    return None
                places = {
                    name: (Path(self._factory.model, file), key) for name, (file, key) in origins["places"].items()
                }
            (stored := StoredWeights(folder)).check()
            return WeightSource(self._factory, None, ExportedModel.read(folder), stored, places)
        except CheckpointError as error:
            self.discard(error)
            return None

    def discard(self, cause: Exception) -> bool:
        """Whether the entry is gone."""
        assert self._key
        logger.warning("The cached deployment of %r is of no use, and is built again.", self._args.model)
        logger.debug("The cache entry failed.", exc_info=cause)
        return self._cache.discard(self._key)

    def keep(self, source: WeightSource, report: Report) -> None:
        if not self._key or not source.blueprint.graph or (names := _code_of(source.model.module)) is None:
            return
        code = {name: (path := str(sys.modules[name].__file__), stamp(path)) for name in names}
        own = [name for name in source.kinds if name not in source.model.kinds]
        places = {name: (path.name, key) for name, (path, key) in source.model.places.items()}
        origins = {"code": code, "places": places, "tokenizer_class": self._factory.tokenizer_class}

        def write(folder: Path) -> None:
            source.blueprint.write(folder)
            write_weights(folder, ((name, source.read(name)) for name in own))
            (folder / _ORIGINS).write_text(json.dumps(origins))

        entries = source.model.module.state_dict()
        size = sum(entries[name].numel() * BITS[source.kinds[name]] // 8 for name in own)
        self._cache.add(self._key, manifest_of(source, report), write, size)
        with suppress(CheckpointError):  # Saving an artifact need not quantize again.
            source.stored = StoredWeights(folder) if (folder := self._cache.open(self._key)) else None


def manifest_of(source: WeightSource, report: Report) -> dict[str, Any]:
    """What a stored folder says of itself."""
    verdict = ("mode", "fallback_reason", "backend", "kernels", "max_logprob_error", "quantization_error")
    return {
        "model": report.model,
        "revision": source.factory.source_revision,
        "quantization": source.blueprint.quantization,
        "verification": {name: getattr(report, name) for name in verdict},
    }


def _key(args: LlmArgs, factory: ModelFactory) -> str | None:
    """None where something unknown shapes the plan: the code of a user's factory or pass, or an object."""
    modules = [type(factory).__module__, *(function.__module__ for function in passes.PASSES)]
    if factory.blueprint or any(module.partition(".")[0] != "autodeploy" for module in modules):
        return None
    folder = Path(factory.model).resolve()
    shaping = {
        "format": FORMAT,
        "libraries": [torch.__version__, version("transformers"), autodeploy.__version__],
        "code": [stamp(path) for path in _source_files()],
        "passes": [function.__name__ for function in passes.PASSES],
        "factory": type(factory).__name__,
        "files": {str(path): stamp(path) for path in folder.iterdir() if path.is_file()},
        "on_gpu": args.device != "cpu" and torch.cuda.is_available(),
        **{name: getattr(args, name) for name in ("model_kwargs", "skip_loading_weights", "trust_remote_code")},
        **{name: getattr(args, name) for name in ("dtype", "quantize", "enable_lora", "transforms")},
    }
    try:
        return hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]
    except TypeError:
        return None


def _source_files() -> list[Path]:
    """Every Python file of this package, also behind its links. Any of them may shape a plan."""
    folders = os.walk(Path(autodeploy.__file__).parent, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in folders for name in names if name.endswith(".py"))


def _code_of(module: torch.nn.Module) -> list[str] | None:
    """The Python modules that define the model. None if any is the user's, since that could call on any other."""
    names = sorted({kind.__module__ for part in module.modules() for kind in type(part).__mro__[:-1]})
    return names if all(map(_is_library, names)) and not _is_patched(names) else None


def _is_library(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _LIBRARIES


def _is_patched(names: Iterable[str]) -> bool:
    """Whether a class or a function in these modules comes from elsewhere. One that is not imported yet has none."""
    modules = [sys.modules[name] for name in names if name in sys.modules and name.startswith(_MODEL_CODE)]
    members = [x for module in modules for x in vars(module).values()]
    classes = [x for x in members if type(x) is type or type(x) is ABCMeta]
    members += [x for kind in classes for x in vars(kind).values()]
    origins = [x.__globals__.get("__name__") for x in members if type(x) is FunctionType]
    return not all(_is_library(name) for name in (*origins, *(kind.__module__ for kind in classes)) if name)

"""Finds what an earlier start has learnt about the same model, and keeps what this one learns."""

import hashlib
import json
import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import autodeploy
from autodeploy.args import LlmArgs
from autodeploy.coded import BITS
from autodeploy.engine.source import Source
from autodeploy.errors import CheckpointError
from autodeploy.factories import ModelFactory
from autodeploy.graph import passes
from autodeploy.report import Report
from autodeploy.store.blueprint import Blueprint
from autodeploy.store.cache import KEY_LENGTH, Cache
from autodeploy.store.folder import FORMAT
from autodeploy.store.weights import StoredWeights, write_weights

logger = logging.getLogger(__name__)

_ORIGINS = "origins.json"
_SHAPING_CODE = ("graph/*.py", "ops/*.py", "factories/**/*.py", "store/*.py", "plan.py", "coded.py", "quantize.py")


class CacheSlot:
    """The place in the cache for one model with one set of options."""

    def __init__(self, args: LlmArgs, factory: ModelFactory) -> None:
        self._args, self._factory = args, factory
        self._cache = Cache(args.cache_dir, args.cache_max_gb * 1e9)
        self._key = _key(args, factory) if args.cache_max_gb and args.mode != "transformers" else None

    def recall(self) -> Source | None:
        try:
            if not (self._key and (folder := self._cache.open(self._key))):
                return None
            with folder.reading(_ORIGINS):
                origins = folder.json(_ORIGINS)
                if any(_stamp(path) != stamp for path, stamp in origins["code"].items()):
                    return None
                places = {
                    name: (Path(self._factory.model, file), key) for name, (file, key) in origins["places"].items()
                }
            (stored := StoredWeights(folder)).check()
            return Source(self._factory, None, Blueprint.read(folder), stored, places)
        except CheckpointError as error:
            self.discard(error)
            return None

    def discard(self, cause: Exception) -> bool:
        """Whether the entry is gone."""
        assert self._key
        logger.warning("The cached deployment of %r is of no use, and is built again.", self._args.model)
        logger.debug("The cache entry failed.", exc_info=cause)
        return self._cache.discard(self._key)

    def keep(self, source: Source, report: Report) -> None:
        if not self._key or not source.blueprint.graph or (code := _code_of(source.model.module)) is None:
            return
        own = [name for name in source.kinds if name not in source.model.kinds]
        places = {name: (path.name, key) for name, (path, key) in source.model.places.items()}

        def write(folder: Path) -> None:
            source.blueprint.write(folder)
            write_weights(folder, ((name, source.read(name)) for name in own))
            (folder / _ORIGINS).write_text(json.dumps({"code": code, "places": places}))

        entries = source.model.module.state_dict()
        size = sum(entries[name].numel() * BITS[source.kinds[name]] // 8 for name in own)
        self._cache.add(self._key, manifest_of(source, report), write, size)


def manifest_of(source: Source, report: Report) -> dict[str, Any]:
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
    package, folder = Path(autodeploy.__file__).parent, Path(factory.model).resolve()
    shaping = {
        "format": FORMAT,
        "libraries": [torch.__version__, version("transformers"), autodeploy.__version__],
        "code": [_stamp(path) for pattern in _SHAPING_CODE for path in sorted(package.glob(pattern))],
        "passes": [function.__name__ for function in passes.PASSES],
        "factory": type(factory).__name__,
        "files": {str(path): _stamp(path) for path in folder.iterdir() if path.is_file()},
        "on_gpu": args.device != "cpu" and torch.cuda.is_available(),
        **{name: getattr(args, name) for name in ("model_kwargs", "skip_loading_weights", "trust_remote_code")},
        **{name: getattr(args, name) for name in ("dtype", "quantize", "enable_lora", "transforms")},
    }
    try:
        return hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]
    except TypeError:
        return None


def _stamp(path: str | Path) -> list[int] | None:
    """Changes whenever the file is written, even by a program that sets the time of modification back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _code_of(module: torch.nn.Module) -> dict[str, list[int] | None] | None:
    """The files that define the model. None if a part has none, as in a notebook."""
    names = {kind.__module__ for part in module.modules() for kind in type(part).__mro__[:-1]}
    paths = [getattr(sys.modules.get(name), "__file__", None) for name in sorted(names)]
    return {str(path): _stamp(str(path)) for path in paths} if all(paths) else None

"""The adapters that an LLM knows by name, and a bounded cache of those that it has read."""

import os
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autodeploy.config.llm_args import LoraConfig
from autodeploy.config.lora_request import LoRARequest
from autodeploy.errors import OptionError, suggestion
from autodeploy.factories import hub, lora
from autodeploy.factories.weight_source import WeightSource
from autodeploy.ops.lora import Adapter

_REMEMBERED_IDS = 4096


@dataclass
class _Read:
    folder: Path
    stamp: list[tuple[int, int]]
    adapter: Adapter


class LoraManager:
    """Works in the callers' threads. Requests that have started keep their adapter, whatever happens here."""

    def __init__(self, config: LoraConfig | None, source: WeightSource | None) -> None:
        self._config = config
        self._source = source
        self.named: dict[str, LoRARequest] = {}
        self._paths: OrderedDict[int, str] = OrderedDict()  # By id.
        self._cache: OrderedDict[str, _Read] = OrderedDict()  # By path, least recently used first.
        self._lock = threading.Lock()
        self._reading = threading.Lock()
        for path in config.lora_dir if config else ():
            self.get(path)

    def load(self, name: str, path: str | os.PathLike[str]) -> LoRARequest:
        request = LoRARequest(name, 0, os.fspath(path))
        self.get(request.path)
        with self._lock:
            request.lora_int_id = 1 + max((*self._paths, *(x.adapter_id for x in self.named.values())), default=0)
            self.named[name] = request
        return request

    def unload(self, name: str) -> None:
        with self._lock:
            if name not in self.named:
                raise OptionError(f"No adapter is loaded as {name!r}.{suggestion(name, self.named)}")
            path = self.named.pop(name).path
            self._cache.pop(path, None)
            self._paths = OrderedDict(item for item in self._paths.items() if item[1] != path)

    def for_request(self, request: Any) -> Adapter:
        """`request` may be TensorRT-LLM's own class."""
        if not all(hasattr(request, name) for name in ("lora_name", "lora_int_id", "lora_path")):
            raise OptionError(f"lora_request must be a LoRARequest, not {type(request).__name__}.")
        if getattr(request, "lora_ckpt_source", "hf") != "hf":
            raise OptionError("lora_ckpt_source must be 'hf'. Convert the adapter to PEFT's form.")
        named = self.named.get(request.lora_name)
        path = request.lora_path or (named.path if named else self._paths.get(request.lora_int_id))
        if self._config and not path:
            raise OptionError(f"The adapter {request.lora_name!r} is not known yet. Give its lora_path.")
        adapter = self.get(path := os.fspath(path or ""))
        with self._lock:
            _put(self._paths, request.lora_int_id, path, _REMEMBERED_IDS)
        return adapter

    def get(self, path: str) -> Adapter:
        """A folder whose files have changed is read again."""
        if not (self._config and self._source):
            raise OptionError("Adapters need an LLM that was started with enable_lora=True.")
        if not (read := self._current(path)):
            with self._reading:
                read = self._current(path) or self._read(path, self._source, self._config.max_lora_rank)
                self._keep(path, read)
        self._keep(path, read)
        return read.adapter

    def _keep(self, path: str, read: _Read) -> None:
        assert self._config
        with self._lock:
            _put(self._cache, path, read, self._config.max_cpu_loras)

    def _current(self, path: str) -> _Read | None:
        read = self._cache.get(path)
        return read if read and _stamp(read.folder) in (read.stamp, []) else None

    @staticmethod
    @torch.no_grad()
    def _read(path: str, source: WeightSource, max_rank: int | None) -> _Read:
        folder = hub.fetch_files(path, lora.CONFIG, lora.WEIGHT_FILES).absolute()

        def read_base(name: str) -> torch.Tensor:
            source.check_unchanged()
            return source.read_original(name)

        stamp = _stamp(folder)
        adapter = lora.read_adapter(folder, source.exported.names, source.lora_targets, read_base, source.quant_types)
        if max_rank and (rank := max(len(change.down) for change in adapter.changes.values())) > max_rank:
            raise OptionError(f"The adapter {path!r} has rank {rank}. Raise lora_config.max_lora_rank, or unset it.")
        return _Read(folder, stamp, adapter)


def _stamp(folder: Path) -> list[tuple[int, int]]:
    files = (folder / name for name in (lora.CONFIG, *lora.WEIGHT_FILES))
    return [(status.st_size, status.st_ctime_ns) for status in (file.stat() for file in files if file.exists())]


def _put(recent: OrderedDict[Any, Any], key: Any, value: Any, limit: int) -> None:
    recent[key] = value
    recent.move_to_end(key)
    while len(recent) > limit:
        recent.popitem(last=False)

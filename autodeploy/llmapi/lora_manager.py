"""The LoRA adapters that an LLM knows by name, and a bounded cache of those that it has read."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from cachetools import Cache, LRUCache

from autodeploy.config.llm_args import LoraConfig
from autodeploy.config.lora_request import LoRARequest
from autodeploy.errors import OptionError, suggestion

if TYPE_CHECKING:
    from autodeploy.factories.weight_source import WeightSource
    from autodeploy.llmapi.adapter_files import AdapterFiles
    from autodeploy.ops.lora import Adapter

_MAX_REMEMBERED_IDS = 4096


class LoraManager:
    """Finds and reads the adapters that requests name.

    It works in the callers' threads. Requests that have started keep their adapter, whatever happens here.

    Args:
        config: None if the LLM was started without LoRA.
        source: The base model's weights, which adapters must fit.
    """

    def __init__(self, config: LoraConfig | None, source: WeightSource | None) -> None:
        self._config = config
        self._source = source
        self.updated_weights: Collection[str] = ()  # Those that are no longer what `source` has.
        self.named: dict[str, LoRARequest] = {}
        self._paths_by_id: LRUCache[int, str] = LRUCache(_MAX_REMEMBERED_IDS)
        max_bytes = int(config.max_cpu_gb * 1e9) if config else 0
        self._cache: LRUCache[str, AdapterFiles] = LRUCache(max_bytes, partial(_cache_size, max_bytes))  # By path.
        self._lock = threading.Lock()  # For those three. A look-up changes an LRU cache too.
        self._read_lock = threading.Lock()  # One adapter is read at a time.
        if config:
            for path in config.lora_dir:
                self.get(path)

    def load(self, name: str, path: str | os.PathLike[str]) -> LoRARequest:
        """Reads an adapter, and keeps it under `name` with a new id."""
        request = LoRARequest(name, 0, os.fspath(path))
        self.get(request.path)
        with self._lock:
            used_ids = [*self._paths_by_id, *(named.adapter_id for named in self.named.values())]
            request.lora_int_id = 1 + max(used_ids, default=0)
            self.named[name] = request
        return request

    def unload(self, name: str) -> None:
        """Forgets a named adapter, and every id that stood for its path."""
        with self._lock:
            if name not in self.named:
                raise OptionError(f"No adapter is loaded as {name!r}.{suggestion(name, self.named)}")
            path = self.named.pop(name).path
            self._cache.pop(path, None)
            for adapter_id in list(self._paths_by_id):
                # The base class reads an entry without counting that as a use.
                if Cache.__getitem__(self._paths_by_id, adapter_id) == path:
                    del self._paths_by_id[adapter_id]

    def for_request(self, request: Any) -> Adapter:
        """Returns the adapter that a request names: by its path, or else by its name, or else by its id.

        Args:
            request: A `LoRARequest`, which may be TensorRT-LLM's own class.

        Raises:
            OptionError: If the request is invalid, or names no known adapter.
            CheckpointError: If the adapter cannot be read, or does not fit the model.
        """
        if not all(hasattr(request, name) for name in ("lora_name", "lora_int_id", "lora_path")):
            raise OptionError(f"lora_request must be a LoRARequest, not {type(request).__name__}.")
        if getattr(request, "lora_ckpt_source", "hf") != "hf":
            raise OptionError("lora_ckpt_source must be 'hf'. Convert the adapter to PEFT's form.")
        path = self._find_path(request)
        if self._config and not path:
            raise OptionError(f"The adapter {request.lora_name!r} is not known yet. Give its lora_path.")
        adapter = self.get(path)
        self.check_norms(adapter, repr(request.lora_name))
        with self._lock:
            self._paths_by_id[request.lora_int_id] = path
        return adapter

    def check_norms(self, adapter: Adapter, name: str = "This") -> None:
        """Raises `OptionError` if this is a DoRA adapter of weights that have been updated."""
        if self.updated_weights and any(
            change.gains is not None and weight in self.updated_weights for weight, change in adapter.changes.items()
        ):
            raise OptionError(
                f"{name} is a DoRA adapter, whose norms are those of the checkpoint's weights, and"
                " update_weights has changed these. Merge it into the update."
            )

    def get(self, path: str) -> Adapter:
        """Returns the adapter in a folder or on the Hub. One whose files have changed is read again."""
        if not (self._config and self._source):
            raise OptionError("Adapters need an LLM that was started with enable_lora=True.")
        cached = self._get_if_fresh(path)
        if cached:
            return cached.adapter
        with self._read_lock:
            cached = self._get_if_fresh(path)  # Another thread may have read it meanwhile.
            if cached is None:
                from autodeploy.llmapi.adapter_files import read_adapter  # It imports PyTorch.

                cached = read_adapter(path, self._source, self._config.max_lora_rank)
                with self._lock:
                    self._cache[path] = cached
                    if len(self._cache) > self._config.max_cpu_loras:
                        self._cache.popitem()
        return cached.adapter

    def _find_path(self, request: Any) -> str:
        """Returns the path of a request's adapter, or an empty string if it is not known."""
        if request.lora_path:
            return os.fspath(request.lora_path)
        with self._lock:
            if request.lora_name in self.named:
                return self.named[request.lora_name].path
            return self._paths_by_id.get(request.lora_int_id, "")

    def _get_if_fresh(self, path: str) -> AdapterFiles | None:
        """Returns the cached adapter, unless its files have changed. It stays valid if they were deleted."""
        with self._lock:
            cached = self._cache.get(path)
        if cached is None or cached.have_changed():
            return None
        return cached


def _cache_size(max_bytes: int, cached: AdapterFiles) -> int:
    """Returns the bytes that an adapter counts for. One that is larger than the cache has all of it to itself."""
    return min(cached.num_bytes, max_bytes)

"""Tells routers which prefixes are cached, as the events that vLLM publishes."""

from typing import Any

from autodeploy.config.kv_events import KvEventsConfig
from autodeploy.engine.event_publisher import EventPublisher
from autodeploy.engine.sequence import Sequence

_MEDIUM = "GPU"  # It names the tier that the model reads directly, so routers give it full credit.


class KvEvents:
    """Collects what enters and leaves the prefix cache, and publishes it in a batch for each step.

    A router matches blocks by their tokens. So those that depend on more, such as a salt, an adapter or an image, are
    left out.
    """

    def __init__(self, config: KvEventsConfig, block_size: int) -> None:
        self._publisher = EventPublisher(config)
        self._block_size = block_size
        self._published: set[bytes] = set()
        self._events: list[dict[str, Any]] = [{"type": "AllBlocksCleared"}]  # An earlier process had this endpoint.

    def on_cached(self, sequence: Sequence, index: int) -> None:
        """Notes that the `index`-th block of a sequence is in the cache."""
        start = index * self._block_size
        stop = start + self._block_size
        block_hash = sequence.block_hashes[index]
        has_image = any(position < stop for position in sequence.extra_hash_keys)
        if sequence.salt or sequence.rope_length or has_image or block_hash in self._published:
            return
        self._published.add(block_hash)
        parent = _number(sequence.block_hashes[index - 1]) if index else None
        last = self._events[-1] if self._events else {}
        if last.get("type") != "BlockStored" or last["block_hashes"][-1] != parent:
            last = {"type": "BlockStored", "block_hashes": [], "parent_block_hash": parent, "token_ids": []}
            last |= {"block_size": self._block_size, "lora_id": None, "medium": _MEDIUM, "lora_name": None}
            self._events.append(last)
        last["block_hashes"].append(_number(block_hash))
        last["token_ids"] += sequence.token_ids[start:stop]

    def on_evicted(self, block_hash: bytes) -> None:
        if block_hash not in self._published:
            return
        self._published.remove(block_hash)
        if not self._events or self._events[-1]["type"] != "BlockRemoved":
            self._events.append({"type": "BlockRemoved", "block_hashes": [], "medium": _MEDIUM})
        self._events[-1]["block_hashes"].append(_number(block_hash))

    def flush(self) -> None:
        if self._events:
            self._publisher.publish(self._events)
            self._events = []

    def close(self) -> None:
        self._publisher.close()


def _number(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[:8])

"""The responses that can be read again or continued. They are kept as JSON, whose size is known."""

import threading
import uuid
from dataclasses import dataclass, field

from cachetools import LRUCache

from autodeploy.serve.errors import ApiError

MAX_RESPONSES = 10_000
MAX_BYTES = 256 * 2**20

_ID_LENGTH = 32  # Of the random part of a response's id.


def new_response_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Returns the id of an output item. It holds that of its response, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


@dataclass(frozen=True)
class StoredResponse:
    """A response and its conversation, both as JSON."""

    response: str
    items: str  # Of the whole conversation, so that it outlives the responses before it.
    output: dict[str, str] = field(default_factory=dict)  # Each output item, by its id.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items) + sum(map(len, self.output.values()))


class ResponseStore:
    """Keeps responses up to `MAX_RESPONSES` and `MAX_BYTES`. It evicts the least recently used, but never the newest.

    With several models, each uses it from a thread of its own.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # The cache would reject an entry that is larger than its limit. Counted as the limit, it evicts all others.
        self._entries: LRUCache[str, StoredResponse] = LRUCache(
            MAX_BYTES, getsizeof=lambda entry: min(entry.size, MAX_BYTES)
        )

    def put(self, response_id: str, entry: StoredResponse) -> None:
        with self._lock:
            self._entries[response_id] = entry
            if len(self._entries) > MAX_RESPONSES:
                self._entries.popitem()

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        """Returns a response, or raises a 404. `param` is the request's field that has named it."""
        with self._lock:
            entry = self._entries.get(response_id)
        if entry is None:
            raise ApiError(
                404,
                f"There is no response {response_id[:80]!r}. It was not stored, was deleted or has made room for newer"
                " ones. To go on, send the whole conversation as input.",
                param,
            )
        return entry

    def get_item(self, item_id: str) -> str:
        """Returns an output item of a response as JSON, or raises a 404."""
        with self._lock:
            entry = self._entries.get("resp_" + item_id.partition("_")[2][:_ID_LENGTH])
        if entry is None or item_id not in entry.output:
            raise ApiError(
                404,
                f"The item_reference {item_id[:80]!r} names no output item of a stored response. To go on, send the"
                " item itself.",
                "input",
            )
        return entry.output[item_id]

    def delete(self, response_id: str) -> None:
        """Removes a response, or raises a 404."""
        with self._lock:
            self.get(response_id)
            del self._entries[response_id]

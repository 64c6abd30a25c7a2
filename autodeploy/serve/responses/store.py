"""The responses that can be read again or continued. They are kept as JSON, whose size is known."""

from collections import OrderedDict
from dataclasses import dataclass

from autodeploy.serve.errors import ApiError

MAX_RESPONSES = 10_000
MAX_BYTES = 256 * 2**20


@dataclass(frozen=True)
class StoredResponse:
    """A response and its conversation, both as JSON."""

    response: str
    items: str  # Of the whole conversation, so that it outlives the responses before it.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


class ResponseStore:
    """Forgets those that were used longest ago, but never the newest."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, StoredResponse] = OrderedDict()
        self._size = 0

    def put(self, response_id: str, entry: StoredResponse) -> None:
        self._entries[response_id] = entry
        self._size += entry.size
        while len(self._entries) > (MAX_RESPONSES if self._size <= MAX_BYTES else 1):
            self.delete(next(iter(self._entries)))

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        if response_id not in self._entries:
            raise ApiError(
                404,
                f"There is no response {response_id[:80]!r}. It was not stored, was deleted or has made room for newer"
                " ones. To go on, send the whole conversation as input.",
                param,
            )
        self._entries.move_to_end(response_id)
        return self._entries[response_id]

    def delete(self, response_id: str) -> None:
        self._size -= self.get(response_id).size
        del self._entries[response_id]

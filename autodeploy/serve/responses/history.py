"""Puts a request's conversation together from its input and the store, and prepares it to be stored again."""

import json
from typing import Any

from pydantic import TypeAdapter

from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import Encoded, to_json
from autodeploy.serve.limits import MAX_MESSAGES
from autodeploy.serve.responses.items import InputItem, Item, ItemReference
from autodeploy.serve.responses.request import ResponseRequest
from autodeploy.serve.responses.store import ResponseStore, StoredResponse

_ITEM: TypeAdapter[Any] = TypeAdapter(InputItem)


class History:
    """What a request takes from the store, still as JSON. Make it on the event loop, and call `items` in a thread.

    Args:
        request: It may have a `previous_response_id`, and references among its items.
        store: Where those are looked up.
        max_bytes: The limit on all that is taken. Without one, a chain could grow without end by items that the
            template leaves out, and a small body could refer to a large item thousands of times.

    Raises:
        ApiError: If something is not stored, or is over the limit.
    """

    def __init__(self, request: ResponseRequest, store: ResponseStore, max_bytes: int) -> None:
        self._own = request.items()
        self._earlier = "[]"
        param = "input"
        if request.previous_response_id is not None:
            param = "previous_response_id"
            self._earlier = store.get(request.previous_response_id, param).items
        ids = [item.id for item in self._own if isinstance(item, ItemReference)]
        self._referred = {item_id: store.get_item(item_id) for item_id in ids}
        self.num_stored_bytes = len(self._earlier) + sum(len(self._referred[item_id]) for item_id in ids)
        if self.num_stored_bytes > max_bytes:
            raise ApiError(
                413,
                f"The conversation so far is larger than {max_bytes:,} bytes. Start a new one, or raise"
                " --max_body_bytes.",
                param,
            )

    def items(self) -> list[Item]:
        """Returns the whole conversation. Raises `ApiError` if it has too many items."""
        earlier = json.loads(self._earlier, object_hook=lambda fields: fields)  # The hook lets other threads run.
        count = len(earlier) + len(self._own)
        if count > MAX_MESSAGES:
            message = f"The conversation has {count:,} items, and may have at most {MAX_MESSAGES:,}. Start a new one."
            raise ApiError(400, message, "previous_response_id")
        items = [_ITEM.validate_python(item) for item in earlier]
        for item in self._own:
            if isinstance(item, ItemReference):
                item = _ITEM.validate_python(json.loads(self._referred[item.id]))
            items.append(item)
        return items


def as_stored(response: dict[str, Any], conversation: list[Item]) -> StoredResponse:
    """Encodes a finished response, and the conversation that led to it, an item at a time."""
    output = {item["id"]: to_json(item) for item in response["output"]}
    items = [to_json(item.model_dump()) for item in conversation]
    items += output.values()
    return StoredResponse(Encoded.of(response).text, f"[{','.join(items)}]", output)

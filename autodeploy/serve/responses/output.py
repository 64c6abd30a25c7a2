"""Builds a response from the deltas of a chat, and with it the events that tell a client of each change."""

import time
from typing import Any

from autodeploy.serve.answer_order import Reasoning, in_written_order
from autodeploy.serve.custom_tools import CustomCallDelta
from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import Encoded, to_json
from autodeploy.serve.parsing import ToolCallDelta
from autodeploy.serve.responses import store
from autodeploy.serve.routes.chat import ChatDelta

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_CALL_TYPES = ("function_call", "custom_tool_call")
# By the type of an item: the name of its text in events, and their other fields.
_TEXTS: dict[str, tuple[str, dict[str, Any]]] = {
    "reasoning": ("reasoning_text", {"content_index": 0}),
    "message": ("output_text", {"content_index": 0, "logprobs": []}),
    "function_call": ("function_call_arguments", {}),
    "custom_tool_call": ("custom_tool_call_input", {}),
}


class ResponseBuilder:
    """Builds one response object and, if `wants_events` is set, the server-sent events that describe each change.

    Items follow one another, and only the last can be open. Every response has at least one item. The `fields` of
    the response may be `Encoded`.
    """

    def __init__(self, fields: dict[str, Any], wants_events: bool) -> None:
        self.items: list[dict[str, Any]] = []
        self.response = {
            "id": store.new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "output": self.items,
            **fields,
        }
        self._wants_events = wants_events
        self._events: list[str] = []
        self._num_events = 0
        self._open: dict[str, Any] = {}  # The item that is being written, if there is one.
        self._pieces: list[str] = []  # Of the open item's text.
        self._is_cut = False
        self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)

    def take_events(self) -> str:
        """Returns the events since the last call, as one string."""
        events = self._events
        self._events = []
        return "".join(events)

    def add(self, delta: ChatDelta) -> None:
        """Adds the reasoning, text and tool calls of one step, in the order in which the model wrote them."""
        for piece in in_written_order(delta):
            match piece:
                case ToolCallDelta():
                    self._add_call(piece)
                case Reasoning():
                    self._add_text("reasoning", piece.text, summary=[])
                case str():
                    self._add_text("message", piece, role="assistant")
        if delta.finish_reason and not self.items:
            self._add_text("message", "", role="assistant")
        if delta.finish_reason:
            self._is_cut = delta.finish_reason == "length"
            is_call_cut = delta.finish_reason == "stop" and self._open["type"] in _CALL_TYPES
            self._close("incomplete" if self._is_cut or is_call_cut else "completed")

    def finish(self, usage: dict[str, Any], reasoning_tokens: int) -> None:
        """Ends a response that has not failed. `usage` has the shape of a chat's."""
        self.response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, usage["completion_tokens"])},
            "total_tokens": usage["total_tokens"],
        }
        if self._is_cut:
            self._end("incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            self._end("completed", completed_at=int(time.time()))

    def fail(self, error: ApiError) -> None:
        """Ends the response with an error. The `error` object in the event makes OpenAI's clients raise."""
        code = "invalid_prompt" if error.status == 400 else "server_error"
        problem = {"code": code, "message": error.message}
        self._emit("error", **problem, param=error.param, error=error.body()["error"])
        self._close("incomplete")
        self._end("failed", error=problem)

    def _end(self, status: str, **fields: Any) -> None:
        self.response |= {"status": status, **fields}
        self._emit(f"response.{status}", response=self.response)

    def _add_text(self, kind: str, text: str, **fields: Any) -> None:
        if self._open.get("type") != kind:
            self._start(kind, content=[], **fields)
            part: dict[str, Any] = {"type": _TEXTS[kind][0], "text": ""}
            if kind == "message":
                part |= {"annotations": [], "logprobs": []}
            self._open["content"].append(part)
            self._emit_inside("content_part.added", content_index=0, part=part)
        self._write(text)

    def _add_call(self, call: ToolCallDelta) -> None:
        if call.id and isinstance(call, CustomCallDelta):
            self._start("custom_tool_call", call_id=call.id, name=call.name, input="")
        elif call.id:
            self._start("function_call", call_id=call.id, name=call.name, arguments="")
        assert self._open["type"] in _CALL_TYPES
        self._write(call.arguments)

    def _start(self, kind: str, **fields: Any) -> None:
        self._close("completed")
        item_id = store.item_id(_ID_PREFIXES[kind], self.response["id"], len(self.items))
        self._open = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self.items.append(self._open)
        self._emit("response.output_item.added", output_index=len(self.items) - 1, item=self._open)

    def _write(self, text: str) -> None:
        if text:
            name, fields = _TEXTS[self._open["type"]]
            self._pieces.append(text)
            self._emit_inside(f"{name}.delta", delta=text, **fields)

    def _close(self, status: str) -> None:
        item = self._open
        if not item:
            return
        text = "".join(self._pieces)
        name, fields = _TEXTS[item["type"]]
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_inside(f"{name}.done", name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = text
            self._emit_inside(f"{name}.done", input=text)
        else:
            item["content"][0]["text"] = text
            self._emit_inside(f"{name}.done", text=text, **fields)
            self._emit_inside("content_part.done", content_index=0, part=item["content"][0])
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self.items) - 1, item=item)
        self._open = {}
        self._pieces = []

    def _emit_inside(self, event: str, /, **fields: Any) -> None:
        """Emits an event about the open item."""
        self._emit(f"response.{event}", item_id=self._open["id"], output_index=len(self.items) - 1, **fields)

    def _emit(self, event: str, /, **fields: Any) -> None:
        if self._wants_events:
            body = {"type": event, "sequence_number": self._num_events, **fields}
            data = Encoded.of(body).text if "response" in fields else to_json(body)
            self._events.append(f"event: {event}\ndata: {data}\n\n")
            self._num_events += 1

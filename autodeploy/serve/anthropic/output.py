"""Builds a message from the deltas of a chat, and with it the events that tell a client of each change."""

import uuid
from collections.abc import Container
from typing import Any

from pydantic_core import from_json

from autodeploy.serve.answer_order import Reasoning, in_written_order
from autodeploy.serve.anthropic import signature
from autodeploy.serve.anthropic.request import MessageRequest
from autodeploy.serve.generation import Generation
from autodeploy.serve.json_response import to_json
from autodeploy.serve.parsing import ToolCallDelta
from autodeploy.serve.routes.chat import ChatDelta


def event(body: dict[str, Any]) -> str:
    """Formats a server-sent event, which is named after its type."""
    return f"event: {body['type']}\ndata: {to_json(body)}\n\n"


class MessageBuilder:
    """Builds one message and, if the request streams, its events. Only the last content block can be open.

    Args:
        request: The request that the message answers.
        generation: Has the model's name and the token counts.
        eager_tools: The tools whose input is sent as it is written. That of the others is checked first.
    """

    def __init__(self, request: MessageRequest, generation: Generation, eager_tools: Container[str]) -> None:
        self._request = request
        self._generation = generation
        self._eager_tools = eager_tools
        self._blocks: list[dict[str, Any]] = []
        self._open: dict[str, Any] = {}  # The block that is being written, if there is one.
        self._pieces: list[str] = []  # Of the open block's text.
        self._events: list[str] = []
        self._has_started = False
        self.message: dict[str, Any] = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": generation.model_name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def take_events(self) -> str:
        """Returns the events since the last call. If there are none, a ping shows that the model is still writing."""
        events = self._events or [event({"type": "ping"})]
        self._events = []
        return "".join(events)

    def add(self, delta: ChatDelta) -> None:
        """Adds the reasoning, text and tool calls of one step."""
        if not self._has_started:  # Only now is it known how much of the prompt was cached.
            self._has_started = True
            self._emit("message_start", message=self.message | {"usage": self._usage() | {"output_tokens": 0}})
        if self._request.max_tokens:
            for piece in in_written_order(delta):
                self._add_piece(piece)
        if delta.finish_reason:
            self._finish(delta)

    def _add_piece(self, piece: str | Reasoning | ToolCallDelta) -> None:
        match piece:
            case ToolCallDelta():
                if piece.id:
                    self._start("tool_use", id=piece.id, name=piece.name, input={})
                assert self._open["type"] == "tool_use"
                self._pieces.append(piece.arguments)
                if piece.arguments and self._open["name"] in self._eager_tools:
                    self._emit_delta("input_json_delta", partial_json=piece.arguments)
            case Reasoning() if self._request.thinking.is_on:
                if self._open.get("type") != "thinking":
                    self._start("thinking", thinking="", signature="")
                self._pieces.append(piece.text)
                if self._request.thinking.display != "omitted":
                    self._emit_delta("thinking_delta", thinking=piece.text)
            case str():
                if self._open.get("type") != "text":
                    self._start("text", text="")
                self._pieces.append(piece)
                self._emit_delta("text_delta", text=piece)

    def _finish(self, delta: ChatDelta) -> None:
        usage = self._usage()
        stop: dict[str, Any] = {"stop_reason": "end_turn", "stop_sequence": None}
        if delta.finish_reason == "length" or not self._request.max_tokens:
            has_all_tokens = usage["output_tokens"] >= self._request.max_tokens
            stop["stop_reason"] = "max_tokens" if has_all_tokens else "model_context_window_exceeded"
        elif isinstance(delta.stop_reason, str):
            stop = {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_reason}
        elif any(block["type"] == "tool_use" for block in self._blocks):
            stop["stop_reason"] = "tool_use"
        self._close(is_cut=stop["stop_reason"] not in ("end_turn", "tool_use"))
        self.message |= stop | {"usage": usage}
        self._emit("message_delta", delta=stop, usage=usage)
        self._emit("message_stop")

    def _usage(self) -> dict[str, int]:
        """Anthropic's `input_tokens` leaves out those that were cached."""
        usage = self._generation.usage()
        num_cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - num_cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": num_cached,
            "output_tokens": usage["completion_tokens"],
        }

    def _start(self, kind: str, **fields: Any) -> None:
        self._close(is_cut=False)
        self._open = {"type": kind, **fields}
        self._blocks.append(self._open)
        self._emit("content_block_start", index=len(self._blocks) - 1, content_block=self._open)

    def _close(self, is_cut: bool) -> None:
        block = self._open
        if not block:
            return
        text = "".join(self._pieces)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            is_omitted = self._request.thinking.display == "omitted"
            block["thinking"] = "" if is_omitted else text
            block["signature"] = signature.encode(text if is_omitted else "")
            self._emit_delta("signature_delta", signature=block["signature"])
        else:
            block["input"] = _tool_input(text, is_cut)
            if block["name"] not in self._eager_tools:
                self._emit_delta("input_json_delta", partial_json=to_json(block["input"]))
        self._emit("content_block_stop", index=len(self._blocks) - 1)
        self._open = {}
        self._pieces = []

    def _emit_delta(self, kind: str, **fields: Any) -> None:
        self._emit("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields})

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._request.stream:
            self._events.append(event({"type": kind, **fields}))


def _tool_input(arguments: str, is_cut: bool) -> dict[str, Any]:
    """Parses the arguments of a call. An input must be an object, so anything else is wrapped in one."""
    try:
        value = from_json(arguments.strip() or "{}", allow_inf_nan=False, allow_partial=is_cut)
    except ValueError:
        value = None
    if isinstance(value, dict):
        return value
    return {"INVALID_JSON": arguments}

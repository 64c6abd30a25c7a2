"""The bodies of POST /v1/messages and /v1/messages/count_tokens, and the chat request that they stand for."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from autodeploy.serve.anthropic.blocks import Texts
from autodeploy.serve.anthropic.tools import ToolChoice, Tools
from autodeploy.serve.anthropic.turns import Turn, as_messages
from autodeploy.serve.chat_protocol import ChatRequest, with_few_parts
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Unsupported, refuse
from autodeploy.serve.limits import MAX_FIELDS, MAX_MESSAGES, MAX_STOPS, Name, at_most
from autodeploy.serve.protocol import Body, Items, RequestBody, Stop

_NOTHING: tuple[Any, ...] = (False, "", [], {})
_USE_CHAT = "Use /v1/chat/completions."
_UNSUPPORTED = {
    # Anthropic's.
    **dict.fromkeys(("container", "compaction", "fallbacks", "resumption"), Unsupported(neutral=_NOTHING)),
    "mcp_servers": Unsupported("Connect to them from the client, and send their tools.", _NOTHING),
    # Those of a chat that have another name here, or that a message has no place for.
    **dict.fromkeys(("logprobs", "top_logprobs", "return_token_ids", "echo"), Unsupported(_USE_CHAT, _NOTHING)),
    **dict.fromkeys(("prompt_logprobs", "prompt_token_ids", "add_generation_prompt"), Unsupported(_USE_CHAT)),
    **dict.fromkeys(("add_special_tokens", "truncate_prompt_tokens"), Unsupported(_USE_CHAT, _NOTHING)),
    **dict.fromkeys(("n", "best_of"), Unsupported("A message has one answer.", (1,))),
    **dict.fromkeys(("reasoning_effort", "include_reasoning"), Unsupported("Use thinking and output_config.effort.")),
    "continue_final_message": Unsupported("A last message of the assistant is always continued."),
    "max_completion_tokens": Unsupported("Use max_tokens."),
    "parallel_tool_calls": Unsupported("Use tool_choice.disable_parallel_tool_use."),
    "response_format": Unsupported("Use output_config.format.", _NOTHING),
    "stop": Unsupported("Use stop_sequences.", _NOTHING),
}
_HINTS = ChatRequest.hints | {
    *("cache_control", "diagnostics", "inference_geo", "speed", "stream_options", "betas"),
    *("billing_policy", "fallback_credit_token", "server_timeout_minutes", "user_profile_id", "workspace_id"),
}
_CHAT_FIELDS = ChatRequest.model_fields.keys() - _UNSUPPORTED.keys() - _HINTS


class ThinkingOptions(Body):
    """A request's `thinking` field."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=1)
    display: Literal["summarized", "omitted"] = "summarized"

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"

    def template_variables(self) -> dict[str, Any]:
        """Returns the options under the names that chat templates have for them."""
        variables: dict[str, Any] = {"enable_thinking": self.is_on, "thinking": self.is_on}
        if self.is_on and self.budget_tokens:
            variables["thinking_budget"] = self.budget_tokens
        return variables


class OutputFormat(Body):
    """The structured output that a request asks for."""

    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    """A request's `output_config` field."""

    model_config = ConfigDict(extra="allow")

    effort: Name | None = None
    format: OutputFormat | None = None

    def model_post_init(self, context: Any, /) -> None:
        for name, value in (self.model_extra or {}).items():
            Unsupported().check(name[:80], value, context)


class ContextManagement(Body):
    """What the server is to remove from a conversation. It removes nothing."""

    edits: Annotated[Items[dict[str, Any]], at_most(MAX_FIELDS)] = []

    def model_post_init(self, context: Any, /) -> None:
        for edit in self.edits:
            if edit.get("keep") not in ("all", {"type": "all"}):
                refuse(f"The edit {edit.get('type')!r:.80} is not supported. Shorten the messages instead.", context)


class CountTokensRequest(RequestBody):
    """The body of POST /v1/messages/count_tokens. Other fields, such as `seed`, mean what they mean in a chat."""

    unsupported = ChatRequest.unsupported | _UNSUPPORTED
    hints = _HINTS | _CHAT_FIELDS  # Neither gets a warning.

    model: Name | None = None
    system: Texts = []
    messages: Annotated[Items[Turn], Field(min_length=1), with_few_parts("content"), at_most(MAX_MESSAGES)]
    tools: Tools = []
    tool_choice: ToolChoice | None = None
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The name that `output_config.format` had as a beta.
    context_management: ContextManagement | None = None
    chat_template_kwargs: Annotated[dict[str, Any], at_most(MAX_FIELDS)] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_thread(cls, data: Any) -> Any:
        """A thread cannot be ignored, since its client sends each turn only once. On this code, it sends them all."""
        if isinstance(data, dict) and data.get("thread"):
            message = "thread is not supported; leave it out, and send the whole conversation."
            raise ApiError(400, message, "thread", code="thread_unsupported_request")
        return data

    def as_chat(self, later_system_role: str) -> ChatRequest:
        """Translates the request. A system message after the start of the conversation gets `later_system_role`."""
        messages = as_messages(self.system, self.messages, later_system_role)
        fields: dict[str, Any] = {
            "model": self.model,
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "tools": [tool.for_chat() for tool in self.tools],
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": self.thinking.template_variables() | self.chat_template_kwargs,
        }
        if self.tool_choice:
            fields |= self.tool_choice.for_chat()
        output_format = self.output_config.format or self.output_format
        if output_format:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": output_format.schema_}}
        others = {name: value for name, value in (self.model_extra or {}).items() if name in _CHAT_FIELDS}
        return ChatRequest.model_validate(others | fields | self._generation_fields())

    def _generation_fields(self) -> dict[str, Any]:
        return {}


class MessageRequest(CountTokensRequest):
    """The body of POST /v1/messages."""

    max_tokens: int = Field(ge=0)  # 0 only fills the prefix cache.
    stop_sequences: Annotated[Items[Annotated[Stop, Field(min_length=1)]], at_most(MAX_STOPS)] = []
    stream: bool = False

    def _generation_fields(self) -> dict[str, Any]:
        return {"max_tokens": max(self.max_tokens, 1), "stop": self.stop_sequences, "stream": self.stream}

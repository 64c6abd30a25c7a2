"""Tool calls and reasoning: how a model writes them, how they are enforced, and how they are read from its text."""

from dataclasses import dataclass, field
from typing import Any

from autodeploy import GuidedDecodingParams

__all__ = ["AnswerFormat", "AnswerParser", "AnswerPlan", "Delta", "ToolCallDelta"]


@dataclass
class ToolCallDelta:
    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


class AnswerParser:
    def feed(self, text: str, is_last: bool) -> Delta:
        return Delta(text)


@dataclass(frozen=True)
class AnswerPlan:
    guided_decoding: GuidedDecodingParams | None
    skip_special_tokens: bool = True

    def parser(self, prompt_token_ids: list[int]) -> AnswerParser:
        return AnswerParser()


class AnswerFormat:
    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None = None,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer

    def plan(
        self,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        guided: GuidedDecodingParams | None = None,
    ) -> AnswerPlan:
        return AnswerPlan(guided)

"""vLLM's fields for structured output: `structured_outputs`, and the `guided_*` fields of its earlier releases."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from autodeploy import GuidedDecodingParams
from autodeploy.serve.limits import MAX_CHOICES, at_most

Choices = Annotated[list[str], Field(min_length=1, fail_fast=True), at_most(MAX_CHOICES)]
Schema = str | dict[str, Any]

_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


class StructuredOutputs(BaseModel):
    """One constraint on the answer. vLLM's options for whitespace and properties must have their defaults."""

    model_config = ConfigDict(extra="forbid")

    json_: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: Literal[False] | None = None
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        values = (self.json_, self.regex, self.choice, self.grammar, self.json_object or None, self.structural_tag)
        if sum(value is not None for value in values) != 1:
            raise ValueError(f"It needs exactly one of {', '.join(_CONSTRAINTS)}.")
        return self

    def guided_decoding(self) -> GuidedDecodingParams:
        if self.choice is not None:
            return GuidedDecodingParams(grammar=_choice_grammar(self.choice))
        return GuidedDecodingParams(
            json=self.json_,
            regex=self.regex,
            grammar=self.grammar,
            json_object=bool(self.json_object),
            structural_tag=self.structural_tag,
        )


def _choice_grammar(choices: list[str]) -> str:
    """Returns a Lark grammar for any one of these texts. As one terminal, none hides another that it begins."""
    literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices if choice)
    if not literals:
        return 'start: ""'
    return f"start: CHOICE{'?' if '' in choices else ''}\nCHOICE: {literals}"

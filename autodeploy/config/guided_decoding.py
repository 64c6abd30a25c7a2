"""What form an answer must have. docs/structured.md explains each field."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from autodeploy.errors import InvalidRequestError, OptionError

MAX_DEPTH = 64
PROMPT_END_TOKENS = 24  # Enough for a marker of reasoning and the blank lines after it, a byte at a time.

ReasoningState = Literal["ahead", "open", "begun", "over"]  # With "begun", the prompt has some of its text too.


class GrammarError(InvalidRequestError):
    """A guide does not compile."""


@dataclass(kw_only=True, slots=True)
class GuidedDecodingParams:
    """At most one field may be set."""

    json: Any = None  # A JSON schema: a dict, its text, or a pydantic model.
    regex: str | None = None
    grammar: str | None = None  # GBNF or Lark.
    json_object: bool = False
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        for name in ("regex", "grammar", "structural_tag"):
            if not isinstance(value := getattr(self, name), str | None):
                raise OptionError(f"GuidedDecodingParams.{name} must be a string, not {type(value).__name__}.")
        if not isinstance(self.json, str | dict | None) and not hasattr(self.json, "model_json_schema"):
            raise OptionError("GuidedDecodingParams.json must be a JSON schema, as dict or text, or a pydantic model.")
        if self.json_object not in (True, False, None):
            raise OptionError("GuidedDecodingParams.json_object must be True or False. A schema goes in json.")
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        if len(given := [name for name, value in values.items() if value not in (None, False)]) > 1:
            raise OptionError(f"GuidedDecodingParams takes one guide, not {' and '.join(given)}.")


def as_format(guided: GuidedDecodingParams) -> dict[str, Any] | None:
    """Any guide but a structural tag, as the part of a structural tag that means the same."""
    if guided.json_object:
        return {"type": "json_schema", "json_schema": {"type": "object"}}
    if guided.json is not None:
        schema = guided.json if isinstance(guided.json, str | dict) else guided.json.model_json_schema()
        return {"type": "json_schema", "json_schema": schema}
    if guided.regex is not None:
        return {"type": "regex", "pattern": guided.regex}
    return None if guided.grammar is None else {"type": "grammar", "grammar": guided.grammar}


def unwrapped(schema: dict[str, Any]) -> Any:
    """OpenAI puts a schema beside a name. Read as a schema itself, that wrapper would allow anything."""
    if "schema" in schema and schema.get("type") in (None, "json_schema"):
        return schema["schema"]
    if "name" in schema and schema.keys() <= {"name", "description", "strict"}:
        raise InvalidRequestError("A json_schema with a name needs the key 'schema'.")
    return schema


def is_too_deep(schema: Any) -> bool:
    """Without recursion, so it copes with any depth, and with a cycle."""
    level = [schema]
    for _ in range(MAX_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = list({id(x): x for items in inside for x in items if isinstance(x, dict | list | tuple)}.values())
    return bool(level)


def reasoning_state(prompt_end: str, begin: str, end: str) -> ReasoningState:
    """A chat template may open the reasoning for the model, or close it to turn it off."""
    text = prompt_end.rstrip()
    return "open" if text.endswith(begin.rstrip()) else "over" if text.endswith(end.rstrip()) else "ahead"

"""Structured output: the constraint on the form of a completion.

docs/features/structured-output.md explains each field.
"""

from dataclasses import dataclass, fields
from typing import Any, Literal

from autodeploy.errors import InvalidRequestError, OptionError

MAX_DEPTH = 64  # The deepest nesting of objects and arrays that a schema may have.
PROMPT_END_TOKENS = 24  # Enough for a reasoning marker and the blank lines after it, a byte at a time.

# Where the model's reasoning stands at the end of the prompt: it may still come ("ahead"), the prompt ends with its
# opening marker ("open"), the prompt has some of its text too ("begun"), or it is closed ("over").
ReasoningState = Literal["ahead", "open", "begun", "over"]


class GrammarError(InvalidRequestError):
    """A structured output constraint cannot be compiled into a grammar."""


@dataclass(kw_only=True, slots=True)
class GuidedDecodingParams:
    """A constraint on the form of a completion (structured output). At most one field may be set.

    Args:
        json: A JSON schema that the completion must match, as a dict, as text or as a pydantic model.
        regex: A regular expression that the whole completion must match.
        grammar: A grammar in GBNF or Lark.
        json_object: Whether the completion must be a JSON object, of any shape.
        structural_tag: Free and constrained parts in turn, in XGrammar's JSON format.

    Raises:
        OptionError: A field has the wrong type, or several are set.
    """

    json: Any = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        for name in ("regex", "grammar", "structural_tag"):
            value = getattr(self, name)
            if not isinstance(value, str | None):
                raise OptionError(f"GuidedDecodingParams.{name} must be a string, not {type(value).__name__}.")
        if not isinstance(self.json, str | dict | None) and not hasattr(self.json, "model_json_schema"):
            raise OptionError("GuidedDecodingParams.json must be a JSON schema, as dict or text, or a pydantic model.")
        if self.json_object not in (True, False, None):
            raise OptionError("GuidedDecodingParams.json_object must be True or False. A schema goes in json.")
        given = [field.name for field in fields(self) if getattr(self, field.name) not in (None, False)]
        if len(given) > 1:
            raise OptionError(f"GuidedDecodingParams takes one constraint, not {' and '.join(given)}.")


def as_format(guided: GuidedDecodingParams) -> dict[str, Any] | None:
    """Converts a constraint to the part of a structural tag that means the same.

    Returns:
        The part, or None if the constraint is empty or is a structural tag already.
    """
    if guided.json_object:
        return {"type": "json_schema", "json_schema": {"type": "object"}}
    if guided.json is not None:
        schema = guided.json
        if not isinstance(schema, str | dict):
            schema = schema.model_json_schema()
        return {"type": "json_schema", "json_schema": schema}
    if guided.regex is not None:
        return {"type": "regex", "pattern": guided.regex}
    if guided.grammar is not None:
        return {"type": "grammar", "grammar": guided.grammar}
    return None


def unwrapped(schema: dict[str, Any]) -> Any:
    """Takes a schema out of OpenAI's wrapper, `{"name": ..., "schema": ...}`. A bare schema is returned as it is.

    Read as a schema itself, the wrapper would allow anything.

    Raises:
        InvalidRequestError: The wrapper holds no schema.
    """
    if "schema" in schema and schema.get("type") in (None, "json_schema"):
        return schema["schema"]
    if "name" in schema and schema.keys() <= {"name", "description", "strict"}:
        raise InvalidRequestError("A json_schema with a name needs the key 'schema'.")
    return schema


def is_too_deep(schema: Any) -> bool:
    """Returns whether a schema nests deeper than `MAX_DEPTH`.

    It goes level by level, without recursion, so it copes with any depth and with a cycle.
    """
    level = [schema]
    for _ in range(MAX_DEPTH):
        next_level = {}  # By id, so that a container that is reached on several paths is visited once.
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            for child in children:
                if isinstance(child, dict | list | tuple):
                    next_level[id(child)] = child
        level = list(next_level.values())
    return bool(level)


def reasoning_state(prompt_end: str, begin: str, end: str) -> ReasoningState:
    """Returns where the reasoning stands after a prompt.

    A chat template may open the reasoning for the model, or close it to turn it off.

    Args:
        prompt_end: The text of the prompt's last tokens.
        begin: The marker that opens reasoning, such as "<think>".
        end: The marker that closes it.
    """
    text = prompt_end.rstrip()
    if text.endswith(begin.rstrip()):
        return "open"
    if text.endswith(end.rstrip()):
        return "over"
    return "ahead"

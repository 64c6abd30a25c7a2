"""What form an answer must have. docs/structured.md explains each field."""

from dataclasses import dataclass, fields
from typing import Any

from autodeploy.errors import OptionError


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
            raise OptionError("GuidedDecodingParams.json must be a JSON schema, as a dict or text, or a pydantic model.")
        if len(names := self._given()) > 1:
            raise OptionError(f"GuidedDecodingParams takes one guide, not {' and '.join(names)}.")

    def _given(self) -> list[str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return [name for name, value in values.items() if value is not None and value is not False]

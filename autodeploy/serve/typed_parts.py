"""Helpers for the objects inside chat and Responses bodies: telling them apart by "type", and passing them on."""

from typing import Any

from pydantic import BaseModel, BeforeValidator


def of_type(*types: str, default: str | None = None) -> BeforeValidator:
    """Returns a validator that rejects an object whose "type" is none of these, and names the type that it has."""

    def check(data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        found = data.get("type") or default
        if found in types:
            return data | {"type": found}
        advice = f"Use {' or '.join(map(repr, types))}."
        if found is None:
            raise ValueError(f"It has no type. {advice}")
        raise ValueError(f"The type {found!r:.80} is not supported. {advice}")

    return BeforeValidator(check)


def as_given(model: BaseModel) -> dict[str, Any]:
    """Returns the fields that the client sent. Unlike `model_dump`, it does not recurse, so any depth will do."""
    return {name: value for name, value in model if name in model.model_fields_set}

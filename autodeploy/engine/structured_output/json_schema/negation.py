"""Writes the opposite of a schema without `not`. A value fails a schema exactly if it fails one of its keywords."""

from itertools import pairwise
from typing import Any

from autodeploy.engine.structured_output.json_schema import patterns
from autodeploy.engine.structured_output.json_schema.disjointness import (
    KINDS,
    Parts,
    Prover,
    identity,
    kind_of,
    kinds,
    kinds_of_type,
    property_schemas,
)
from autodeploy.engine.structured_output.json_schema.patterns import UnenforceableError
from autodeploy.engine.structured_output.json_schema.reader import UNENFORCEABLE, Schema, Target

# For each bound: the type that it applies to, the opposite bound, and what to add to the value for that.
_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}
# These have no opposite, so they must be unable to fail.
_TYPES_OF_KEYWORDS = {
    "multipleOf": "number",
    **dict.fromkeys(("pattern", "format"), "string"),
    **dict.fromkeys(("items", "prefixItems", "uniqueItems"), "array"),
    **dict.fromkeys(("additionalProperties", "patternProperties", "propertyNames"), "object"),
}


class Negator:
    """Negates schemas."""

    def __init__(self, prover: Prover) -> None:
        self._prover = prover
        self._open_targets: set[Target] = set()

    def negate(self, schema: Schema, given: list[Schema]) -> Schema:
        """Returns a schema for the values that do not fit this one, among those that fit all that is `given`.

        Raises:
            UnenforceableError: If that cannot be written without `not`.
        """
        if isinstance(schema, bool):
            return not schema
        if self._prover.are_disjoint([*given, schema]):
            return True
        parts = self._prover.flatten(given)
        options = []
        for keyword in schema:
            options += self._failures(keyword, schema, given, parts)
        options = [option for option in options if not self._prover.are_disjoint([*given, option], 1)]
        if not options:
            return False
        return {"anyOf": options}

    def _failures(self, keyword: str, schema: dict[str, Any], given: list[Schema], parts: Parts) -> list[Schema]:
        """Returns schemas for the ways in which a value can fail one keyword."""
        value = schema[keyword]
        match keyword:
            case "type":
                return _other_kinds(kinds_of_type(value), kinds(parts))
            case "enum":
                options = _other_values(value, kinds(parts))
                self._prover.budget.spend(len(str(options)) // 16)
                return options
            case "required":
                return [{"type": "object", "properties": {name: False}} for name in value]
            case "properties" if "object" in kinds(parts):
                return [self._wrong_property(name, part, parts) for name, part in value.items()]
            case "allOf":
                return [self.negate(part, given) for part in value]
            case "anyOf":
                return [{"allOf": [self.negate(part, given) for part in value]}]
            case "oneOf":
                self._prover.budget.spend(len(value) ** 2)
                pairs = [{"allOf": [one, other]} for index, one in enumerate(value) for other in value[:index]]
                return [{"allOf": [self.negate(part, given) for part in value]}, *pairs]
            case "not":
                return [value]
            case "if":
                return [
                    {"allOf": [value, self.negate(schema.get("then", True), given)]},
                    {"allOf": [self.negate(value, given), self.negate(schema.get("else", True), given)]},
                ]
            case "$ref":
                return [self._negate_target(value, given)]
            case "then" | "else" | "properties":
                return []
            case _ if keyword == UNENFORCEABLE:
                raise UnenforceableError(value)
            case _ if keyword in _BOUNDS:
                type_name, opposite, step = _BOUNDS[keyword]
                if step and value + step < 0:
                    return []
                return [{"type": type_name, opposite: value + step}]
        if _cannot_fail(keyword, schema, parts):
            return []
        if keyword == "additionalProperties" and not schema.get("patternProperties"):
            for part in parts:
                if part.get("additionalProperties") is False and not part.get("patternProperties"):
                    names = [name for name in part.get("properties", ()) if name not in schema.get("properties", ())]
                    return [self._wrong_property(name, value, parts) for name in names]
        raise UnenforceableError(f"it has no form for the values that fail {keyword!r}")

    def _wrong_property(self, name: str, schema: Schema, parts: Parts) -> Schema:
        given = property_schemas(parts, name)
        wrong = False if _is_among(schema, given) else self.negate(schema, given)
        return {"type": "object", "properties": {name: wrong}, "required": [name]}

    def _negate_target(self, target: Target, given: list[Schema]) -> Schema:
        if target in self._open_targets:
            raise UnenforceableError("it has no form for the values that fail a recursive schema")
        self._open_targets.add(target)
        try:
            return self.negate(target.schema, given)
        finally:
            self._open_targets.remove(target)


def _cannot_fail(keyword: str, schema: dict[str, Any], parts: Parts) -> bool:
    """Whether a keyword says nothing, applies to no value of the schema's type, or is among those that are given."""
    value = schema[keyword]
    if value == {} or value is (keyword != "uniqueItems"):
        return True
    if not kinds([*parts, schema]) & kinds_of_type(_TYPES_OF_KEYWORDS[keyword]):
        return True
    if keyword == "additionalProperties" or (keyword == "items" and any("prefixItems" in part for part in parts)):
        return False  # What they apply to depends on the keywords beside them.
    return _is_among(value, [part[keyword] for part in parts if keyword in part])


def _is_among(value: Any, others: list[Any]) -> bool:
    """As `in`, except that true is not 1."""
    return any(other == value and identity(other) == identity(value) for other in others)


def _other_kinds(excluded: set[str], possible: set[str]) -> list[Schema]:
    others = [kind for kind in KINDS if kind in possible - excluded]
    if "number" in others and "integer" in excluded & possible:
        raise UnenforceableError("it has no form for the numbers that are no integers")
    return [{"type": kind} for kind in others]


def _other_values(values: list[Any], possible: set[str]) -> list[Schema]:
    listed = set(map(kind_of, values)) & possible
    if listed & {"array", "object"}:
        raise UnenforceableError("it has no form for all arrays or objects but some")
    options: list[Schema] = []
    if "boolean" in listed:
        options += [{"enum": [flag]} for flag in (False, True) if not any(value is flag for value in values)]
    if "string" in listed:
        texts = dict.fromkeys(value for value in values if isinstance(value, str))
        options.append({"type": "string", "pattern": patterns.other_than(texts)})
    if listed & {"integer", "number"}:
        listed |= {"integer", "number"}
        numbers = sorted(value for value in values if kind_of(value) in ("integer", "number"))
        options.append({"type": "number", "exclusiveMaximum": numbers[0]})
        options += [{"type": "number", "exclusiveMinimum": a, "exclusiveMaximum": b} for a, b in pairwise(numbers)]
        options.append({"type": "number", "exclusiveMinimum": numbers[-1]})
    return options + _other_kinds(listed, possible)

"""Proves that no value fits several schemas at once. Where it finds no proof, it takes them to overlap."""

import math
from collections.abc import Hashable
from typing import Any

from autodeploy.engine.structured_output.json_schema.reader import Budget, Schema, Target

# Every value has one kind. The kinds are JSON Schema's types, but "number" is only one that is no integer.
KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")
_KINDS_OF_CLASSES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
_MAX_DEPTH = 4  # Of the properties, items and unions that a proof looks into.

Parts = list[dict[str, Any]]  # Schemas that all hold, and whose `allOf` and `$ref` are among them.


def kind_of(value: Any) -> str:
    if type(value) in _KINDS_OF_CLASSES:
        return _KINDS_OF_CLASSES[type(value)]
    return "number" if value % 1 else "integer"


def identity(value: Any) -> Hashable:
    """Returns a key that is equal for equal JSON values. To Python, True would equal 1."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((name, identity(part)) for name, part in value.items())
    if isinstance(value, bool):
        return (bool, value)
    return value


def kinds_of_type(types: str | list[str]) -> set[str]:
    kinds = {types} if isinstance(types, str) else set(types)
    if "number" in kinds:
        kinds.add("integer")
    return kinds


def kinds(parts: Parts) -> set[str]:
    """Returns the kinds that `type` and `enum` leave."""
    left = set(KINDS)
    for part in parts:
        if "type" in part:
            left &= kinds_of_type(part["type"])
        if "enum" in part:
            left &= set(map(kind_of, part["enum"]))
    return left


def listed_values(parts: Parts) -> list[Any] | None:
    """Returns values among which are all that fit, or None if the schemas list none."""
    lists = [part["enum"] for part in parts if "enum" in part]
    left = kinds(parts)
    if not lists and left <= {"null", "boolean"}:
        lists = [[None, False, True]]
    if not lists:
        return None
    values = {identity(value): value for value in lists[0] if kind_of(value) in left}
    for other in lists[1:]:
        keys = set(map(identity, other))
        values = {key: value for key, value in values.items() if key in keys}
    return list(values.values())


def property_schemas(parts: Parts, name: str) -> list[Schema]:
    """Returns schemas that the property with this name must fit."""
    schemas = []
    for part in parts:
        if name in part.get("properties", ()):
            schemas.append(part["properties"][name])
        elif "additionalProperties" in part and not part.get("patternProperties"):
            schemas.append(part["additionalProperties"])
    return schemas


class Prover:
    """Looks for proofs, within a budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget

    def flatten(self, schemas: list[Schema]) -> Parts:
        parts: Parts = []
        seen: set[Target] = set()
        todo = list(schemas)
        while todo:
            schema = todo.pop()
            if isinstance(schema, bool):
                schema = {} if schema else {"enum": []}
            self.budget.spend(1 + (len(schema.get("enum", ())) + len(schema.get("required", ()))) // 4)
            parts.append(schema)
            todo += schema.get("allOf", ())
            if "$ref" in schema and schema["$ref"] not in seen:
                seen.add(schema["$ref"])
                todo.append(schema["$ref"].schema)
        return parts

    def are_disjoint(self, schemas: list[Schema], depth: int = _MAX_DEPTH) -> bool:
        """Whether no value fits all of these schemas."""
        parts = self.flatten(schemas)
        values = listed_values(parts)
        if values is not None:
            if not any(_is_within_bounds(parts, value) for value in values):
                return True
        elif all(self._has_none_of(kind, parts, depth) for kind in kinds(parts)):
            return True
        return depth > 0 and self._is_each_branch_disjoint(parts, depth)

    def _is_each_branch_disjoint(self, parts: Parts, depth: int) -> bool:
        for part in parts:
            for keyword in ("anyOf", "oneOf"):
                if keyword not in part:
                    continue
                others: list[Schema] = [_without(each, keyword if each is part else "") for each in parts]
                return all(self.are_disjoint([*others, branch], depth - 1) for branch in part[keyword])
        return False

    def _has_none_of(self, kind: str, parts: Parts, depth: int) -> bool:
        if kind in ("integer", "number"):
            lowest, highest = _number_bounds(parts)
            return lowest > highest
        if kind not in _SIZES:
            return False
        fewest, most = _size_bounds(parts, kind)
        if fewest > most:
            return True
        if kind == "array" and fewest and depth:
            return self.are_disjoint([[*part.get("prefixItems", ()), part.get("items", True)][0] for part in parts], 0)
        if kind == "object" and depth:
            required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
            self.budget.spend(len(required) * len(parts) // 16)
            return any(self.are_disjoint(property_schemas(parts, name), depth - 1) for name in required)
        return False


def _without(part: dict[str, Any], keyword: str) -> dict[str, Any]:
    """Returns one of some `Parts` without a keyword, and without those that stand for the other parts."""
    return {key: value for key, value in part.items() if key not in (keyword, "allOf", "$ref")}


def _is_within_bounds(parts: Parts, value: Any) -> bool:
    kind = kind_of(value)
    if kind in ("integer", "number"):
        lowest, highest = _number_bounds(parts)
        return lowest <= (value, 0) <= highest
    if kind in _SIZES:
        fewest, most = _size_bounds(parts, kind)
        return fewest <= len(value) <= most
    return True


def _number_bounds(parts: Parts) -> tuple[tuple[float, int], tuple[float, int]]:
    """Returns the bounds as pairs, whose second number moves an exclusive bound just inwards."""
    lowest = (-math.inf, 0)
    highest = (math.inf, 0)
    for part in parts:
        lowest = max(lowest, (part.get("minimum", -math.inf), 0), (part.get("exclusiveMinimum", -math.inf), 1))
        highest = min(highest, (part.get("maximum", math.inf), 0), (part.get("exclusiveMaximum", math.inf), -1))
    return lowest, highest


def _size_bounds(parts: Parts, kind: str) -> tuple[int, float]:
    fewest = max((part.get(f"min{_SIZES[kind]}", 0) for part in parts), default=0)
    most = min((part.get(f"max{_SIZES[kind]}", math.inf) for part in parts), default=math.inf)
    return fewest, most

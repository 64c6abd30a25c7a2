"""Replaces the keywords that llguidance lacks with ones that it has."""

import json
import math
from collections.abc import Callable
from itertools import permutations
from typing import Any

from autodeploy.engine.structured_output.json_schema import patterns
from autodeploy.engine.structured_output.json_schema.disjointness import Prover, kinds, listed_values
from autodeploy.engine.structured_output.json_schema.negation import Negator
from autodeploy.engine.structured_output.json_schema.patterns import UnenforceableError
from autodeploy.engine.structured_output.json_schema.reader import UNENFORCEABLE, Budget, Reader, Schema, Target

MAX_UNIQUE_ARRAYS = 400  # `uniqueItems` becomes a list of all arrays that fit. Five values give 326.


def rewrite(document: dict[str, Any], is_lenient: bool, budget: Budget) -> dict[str, Any]:
    """Returns a schema that the same values fit, in the keywords that llguidance has.

    Args:
        document: A whole schema, of any draft.
        is_lenient: Whether to leave out what cannot be rewritten, and to read such a `oneOf` as `anyOf`.
        budget: The work that it may take.

    Raises:
        ValueError: If it is invalid, takes too much work, or has such a part and `is_lenient` is false.
    """
    return _Rewriter(budget, is_lenient).rewrite_document(Reader(document, budget).root)


class _Rewriter:
    def __init__(self, budget: Budget, is_lenient: bool) -> None:
        self._budget = budget
        self._is_lenient = is_lenient
        self._prover = Prover(budget)
        self._negator = Negator(self._prover)
        self._names: dict[Target, str] = {}  # In the `$defs` of the result.
        self._unwritten: list[Target] = []
        # Each of these takes a schema, and returns one that holds together with its other keywords.
        self._replacements: dict[str, Callable[[dict[str, Any]], Schema]] = {
            "oneOf": self._one_of,
            "not": self._not,
            "if": self._if,
            "propertyNames": self._property_names,
            "uniqueItems": self._unique_items,
            "minProperties": _min_properties,
            UNENFORCEABLE: _refuse,
        }

    def rewrite_document(self, root: Target) -> dict[str, Any]:
        reference = self._reference(root)
        definitions = {}
        while self._unwritten:
            target = self._unwritten.pop()
            definitions[self._names[target]] = self._rewrite(target.schema)
        return {"$ref": reference, "$defs": definitions}

    def _reference(self, target: Target) -> str:
        if target not in self._names:
            self._names[target] = str(len(self._names))
            self._unwritten.append(target)
        return f"#/$defs/{self._names[target]}"

    def _rewrite(self, schema: Schema) -> Schema:
        self._budget.spend(1)
        if isinstance(schema, bool):
            return schema
        replaced = [keyword for keyword in schema if keyword in self._replacements]
        if "minProperties" in schema and not _optional_names(schema):  # llguidance then takes it.
            replaced.remove("minProperties")
        result: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword in replaced or keyword in ("then", "else"):
                continue
            if keyword == "$ref":
                result[keyword] = self._reference(value)
            elif keyword in ("properties", "patternProperties"):
                self._budget.spend(sum(map(len, value)) // 32)
                result[keyword] = {name: self._rewrite(part) for name, part in value.items()}
            elif keyword in ("allOf", "anyOf", "prefixItems"):
                result[keyword] = list(map(self._rewrite, value))
            elif keyword in ("items", "additionalProperties"):
                result[keyword] = self._rewrite(value)
            else:
                self._budget.spend(len(json.dumps(value)) // 32)  # A part may be written many times.
                result[keyword] = value
        # They come last, so that the properties keep their order.
        further = [self._replace(keyword, schema) for keyword in replaced]
        if further:
            result["allOf"] = result.get("allOf", []) + further
        return result

    def _replace(self, keyword: str, schema: dict[str, Any]) -> Schema:
        try:
            replacement = self._replacements[keyword](schema)
        except UnenforceableError as error:
            if not self._is_lenient:
                what = "the schema" if keyword == UNENFORCEABLE else repr(keyword)
                raise UnenforceableError(f"llguidance cannot enforce {what}, because {error}") from None
            replacement = {"anyOf": schema["oneOf"]} if keyword == "oneOf" else True
        return self._rewrite(replacement)

    def _others(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Returns the keywords of a schema that stay as they are, on which a replacement may therefore rely."""
        return {keyword: value for keyword, value in schema.items() if keyword not in self._replacements}

    def _one_of(self, schema: dict[str, Any]) -> Schema:
        """Makes each branch exclude those that it may overlap with."""
        branches = schema["oneOf"]
        others = self._others(schema)
        options = [[branch] for branch in branches]
        for index, branch in enumerate(branches):
            for other_index, other in enumerate(branches[:index]):
                if not self._prover.are_disjoint([others, branch, other]):
                    options[index].append(self._negator.negate(other, [others, branch]))
                    options[other_index].append(self._negator.negate(branch, [others, other]))
        return {"anyOf": [{"allOf": option} for option in options]}

    def _not(self, schema: dict[str, Any]) -> Schema:
        return self._negator.negate(schema["not"], [self._others(schema)])

    def _if(self, schema: dict[str, Any]) -> Schema:
        condition = schema["if"]
        if "then" not in schema:
            return {"anyOf": [condition, schema.get("else", True)]}
        opposite = self._negator.negate(condition, [self._others(schema)])
        return {"anyOf": [{"allOf": [schema["then"], condition]}, {"allOf": [schema.get("else", True), opposite]}]}

    def _property_names(self, schema: dict[str, Any]) -> Schema:
        parts = self._prover.flatten([schema["propertyNames"], {"type": "string"}])
        names = listed_values(parts)
        closed: list[Schema] = []
        if names is not None:
            closed.append({"properties": dict.fromkeys(names, True), "additionalProperties": False})
        for part in parts:
            unknown = part.keys() - {"type", "enum", "allOf", "$ref", "pattern", "minLength", "maxLength"}
            if unknown:
                raise UnenforceableError(f"its schema has {min(unknown)!r}")
            name_patterns = [part["pattern"]] if "pattern" in part else []
            if "minLength" in part or "maxLength" in part:
                name_patterns.append(f"^{patterns.ANY}{{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$")
            closed += [{"patternProperties": {each: True}, "additionalProperties": False} for each in name_patterns]
        if len([each for each in [schema, *closed] if isinstance(each, dict) and each.get("patternProperties")]) > 1:
            raise UnenforceableError("the names have several patterns or lengths to fit")
        return {"allOf": closed}

    def _unique_items(self, schema: dict[str, Any]) -> Schema:
        most = schema.get("maxItems", math.inf)
        if not schema["uniqueItems"] or most < 2 or "array" not in kinds([schema]):
            return True
        values = listed_values(self._prover.flatten([schema.get("items", True)]))
        if values is None or "prefixItems" in schema:
            raise UnenforceableError("its items are not from one list of values")
        arrays: list[list[Any]] = []
        for length in range(schema.get("minItems", 0), min(most, len(values)) + 1):
            if len(arrays) + math.perm(len(values), length) > MAX_UNIQUE_ARRAYS:
                raise UnenforceableError(f"more than {MAX_UNIQUE_ARRAYS} arrays fit")
            arrays += map(list, permutations(values, length))
        self._budget.spend(len(arrays) * len(json.dumps(values)) // 256)
        return {"anyOf": [{"enum": arrays}, {"type": ["null", "boolean", "number", "string", "object"]}]}


def _optional_names(schema: dict[str, Any]) -> list[str]:
    required = set(schema.get("required", ()))
    return [name for name, part in schema.get("properties", {}).items() if part is not False and name not in required]


def _min_properties(schema: dict[str, Any]) -> Schema:
    """Asks for one of the optional properties, or for one that the schema does not list."""
    num_missing = schema["minProperties"] - len(set(schema.get("required", ())))
    if num_missing > 1:
        raise UnenforceableError("it asks for several of the optional properties")
    if num_missing < 1:
        return True
    names = _optional_names(schema)
    unlisted = {"properties": dict.fromkeys(names, False), "minProperties": schema["minProperties"]}
    return {"anyOf": [*({"required": [name]} for name in names), unlisted]}


def _refuse(schema: dict[str, Any]) -> Schema:
    raise UnenforceableError(schema[UNENFORCEABLE])

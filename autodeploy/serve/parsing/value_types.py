"""Which values a tool's JSON schema allows for each parameter, and which of them a bare text stands for.

A format that writes strings without quotes needs this, because only the schema tells "12" from 12.
"""

import ast
import json
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any
from urllib.parse import unquote

from autodeploy.config.guided_decoding import MAX_DEPTH

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
INVALID = object()  # What a text that is not JSON is parsed as.

_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
# Schemas that are written by hand often have Python's names.
_TYPE_NAMES = {name: name for name in _TYPES.values()} | {kind.__name__: name for kind, name in _TYPES.items()}
_ONLY_FOR_STRINGS = frozenset({"pattern", "minLength", "maxLength"})
_STRING_KEYWORDS = _ONLY_FOR_STRINGS | {"format", "not", "if"}


@dataclass(frozen=True)
class ValueSet:
    """The values that a schema allows, judged by their types and by `enum` and `const`.

    Attributes:
        types: The types of which any value is allowed.
        listed: The other values, each as its type and its JSON.
        string_keywords: The keywords that restrict its strings further.
    """

    types: frozenset[str] = frozenset()
    listed: frozenset[tuple[str, str]] = frozenset()
    string_keywords: frozenset[str] = frozenset()

    def __contains__(self, value: Any) -> bool:
        return _type_of(value) in self.types or _entry(value) in self.listed

    def __and__(self, other: "ValueSet") -> "ValueSet":
        listed = self.listed & other.listed
        listed |= {entry for entry in self.listed if entry[0] in other.types}
        listed |= {entry for entry in other.listed if entry[0] in self.types}
        return ValueSet(self.types & other.types, listed, self.string_keywords | other.string_keywords)

    @property
    def all_types(self) -> frozenset[str]:
        """The types of which at least one value is allowed."""
        return self.types | {kind for kind, _ in self.listed}

    @property
    def listed_strings(self) -> list[str]:
        return sorted(json.loads(text) for kind, text in self.listed if kind == "string")

    def read(self, text: str) -> Any:
        """Returns the value that a bare text stands for. If it can be a string or something else, it is the latter."""
        value = parse_literal(text)
        if text in self:
            if value is INVALID or isinstance(value, str) or value not in self:
                return text
            if value is not None and self.types == ANY_VALUE.types and self.string_keywords & _ONLY_FOR_STRINGS:
                return text  # The schema names no type, but describes a string.
            if isinstance(value, list | dict) or text in (json.dumps(value), str(value)):
                return value
            return text  # No template writes a number as "1.10".
        if value is INVALID:
            value = parse_json(text.strip().lower())
        if value is not INVALID and value in self:
            return value
        if text.strip() in self:
            return text.strip()
        if value is INVALID or "string" in self.all_types:
            return text
        return value

    def read_unquoted(self, text: str) -> Any:
        """Does the same in a format whose strings have quotes, so that a text without them is rather something else."""
        value = parse_literal(text)
        if value is not INVALID and (value in self or value is None):
            return value
        return self.read(text)

    def retyped(self, value: Any) -> Any:
        """Returns a parsed value as it is, unless it is a string where none is allowed. That is read as bare text."""
        if isinstance(value, str) and "string" not in self.all_types:
            return self.read(value)
        return value


ANY_VALUE = ValueSet(frozenset(_TYPES.values()))


class ParameterSchemas:
    """The parameters of one tool, wherever its schema defines them. Each part of the schema is looked at once.

    Attributes:
        properties: The schema of each parameter.
        required: The parameters that every call must have.
        is_open: Whether the schema invites parameters that it does not name.
    """

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._known: dict[int, ValueSet] = {}  # By the id of a schema.
        certain = self._applied(("allOf",))
        certain_ids = set(map(id, certain))
        possible = [schema for schema in self._applied(("allOf", "anyOf", "oneOf")) if id(schema) not in certain_ids]
        self.required = {str(name) for schema in certain for name in _list(schema, "required")}

        parts: dict[str, list[Any]] = _by_name(certain)
        for name, options in _by_name(possible).items():
            parts.setdefault(name, [_joined("anyOf", options)])
        self.properties = {name: _joined("allOf", schemas) for name, schemas in parts.items()}

        others: list[Any] = []
        for schema in certain + possible:
            others += _dict(schema, "patternProperties").values()
            if schema.get("additionalProperties", False) is not False:
                others.append(schema["additionalProperties"])
        self._others = _joined("anyOf", others or [{}])
        is_closed = any("properties" in schema or "additionalProperties" in schema for schema in certain + possible)
        self.is_open = bool(others) or not is_closed
        for name in sorted(self.required - self.properties.keys()):
            self.properties[name] = self._others

    def values(self, name: str) -> ValueSet:
        """Returns the values that a parameter may have."""
        return self.values_of(self.properties.get(name, self._others))

    def values_of(self, schema: Any) -> ValueSet:
        """Returns the values that a part of the root allows."""
        return self._values(schema, MAX_DEPTH)

    def _applied(self, keywords: tuple[str, ...]) -> list[dict[str, Any]]:
        """Returns the root, and the schemas that it applies to the same object by `$ref` or these keywords."""
        result = [self._root]
        ids = {id(self._root)}
        for schema in result:
            parts = [part for keyword in keywords for part in _list(schema, keyword)]
            for part in [self.target(schema), *parts]:
                if isinstance(part, dict) and id(part) not in ids:
                    ids.add(id(part))
                    result.append(part)
        return result

    def target(self, schema: dict[str, Any]) -> Any:
        """Returns the part of the root that a schema's `$ref` points to, or None."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        target: Any = self._root
        with suppress(LookupError, TypeError, ValueError):
            for step in unquote(reference).split("/")[1:]:
                if isinstance(target, list):
                    target = target[int(step)]
                else:
                    target = target[step.replace("~1", "/").replace("~0", "~")]
            return target
        return None

    def _values(self, schema: Any, depth: int) -> ValueSet:
        if schema is False:
            return ValueSet()
        if not isinstance(schema, dict) or not depth:
            return ANY_VALUE
        if id(schema) not in self._known:
            self._known[id(schema)] = ValueSet()  # A schema that leads back to itself adds no values.
            self._known[id(schema)] = self._find_values(schema, depth - 1)
        return self._known[id(schema)]

    def _find_values(self, schema: dict[str, Any], depth: int) -> ValueSet:
        parts = [ValueSet(_declared_types(schema), string_keywords=_STRING_KEYWORDS.intersection(schema))]
        if "const" in schema:
            parts.append(_listing([schema["const"]]))
        if _list(schema, "enum"):
            parts.append(_listing(schema["enum"]))
        parts += [self._values(part, depth) for part in [self.target(schema), *_list(schema, "allOf")]]
        for keyword in ("anyOf", "oneOf"):
            if _list(schema, keyword):
                parts.append(_union([self._values(option, depth) for option in schema[keyword]]))
        values = _intersection(parts)
        if schema.get("nullable") is True:  # OpenAPI's spelling, which transformers uses too.
            return _union([values, ValueSet(frozenset({"null"}))])
        return values


def parse_json(text: str) -> Any:
    """Returns the value of a JSON text, whose strings may hold line breaks, or else `INVALID`."""
    with suppress(ValueError, RecursionError):
        return _as_json(json.loads(text, strict=False))
    return INVALID


def parse_literal(text: str) -> Any:
    """Returns the value of a text in JSON or, as some templates write it, in Python's syntax. Else `INVALID`."""
    text = text.strip()
    value = parse_json(PYTHON_LITERALS.get(text, text))
    if value is INVALID and text.startswith(("{", "[")):
        errors = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError)
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            return _as_json(ast.literal_eval(text))
    return value


def _as_json(value: Any) -> Any:
    """Returns a value in JSON's types. It raises for one that Python reads but that cannot be sent on, such as NaN."""
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())


def _type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _TYPES.get(type(value), "array")


def _entry(value: Any) -> tuple[str, str]:
    return _type_of(value), json.dumps(value, sort_keys=True)


def _listing(values: list[Any]) -> ValueSet:
    return ValueSet(listed=frozenset(map(_entry, values)))


def _declared_types(schema: dict[str, Any]) -> frozenset[str]:
    listed = ["null" if name is None else name for name in _list(schema, "type")]  # As YAML reads [string, null].
    names = [str(name).lower() for name in listed or [schema.get("type")]]
    if not all(name in _TYPE_NAMES for name in names):
        return ANY_VALUE.types
    types = {_TYPE_NAMES[name] for name in names}
    if "number" in types:
        types.add("integer")
    return frozenset(types)


def _distinct(parts: Iterable[ValueSet]) -> list[ValueSet]:
    """Drops repeats, so that many references to one large `enum` cost no more than one."""
    return list(dict.fromkeys(parts))


def _union(parts: list[ValueSet]) -> ValueSet:
    parts = _distinct(parts)
    types = frozenset(kind for part in parts for kind in part.types)
    keywords = frozenset(keyword for part in parts if "string" in part.all_types for keyword in part.string_keywords)
    lists = [part.listed for part in parts if part.listed] or [frozenset()]
    if len(lists) == 1:
        return ValueSet(types, lists[0], keywords)
    return ValueSet(types, lists[0].union(*lists[1:]), keywords)


def _intersection(parts: list[ValueSet]) -> ValueSet:
    parts = [part for part in _distinct(parts) if part != ANY_VALUE] or [ANY_VALUE]
    return reduce(and_, sorted(parts, key=lambda part: len(part.listed)))


def _by_name(schemas: list[dict[str, Any]]) -> dict[str, list[Any]]:
    result: dict[str, list[Any]] = {}
    for schema in schemas:
        for name, part in _dict(schema, "properties").items():
            result.setdefault(name, []).append(part)
    return result


def _joined(keyword: str, schemas: list[Any]) -> Any:
    if len(schemas) == 1:
        return schemas[0]
    return {keyword: schemas}


def _list(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _dict(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}

"""The tools of a request, checked."""

import re
from dataclasses import dataclass, replace
from typing import Any

from autodeploy.config.guided_decoding import MAX_DEPTH, is_too_deep
from autodeploy.errors import InvalidRequestError, suggestion

NAME = r"[\w.:/-]{1,128}"
NOTES = {"title", "description", "default", "examples"}  # Keywords that constrain nothing.
_RANGES = {
    *("pattern", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # A JSON schema.
    is_strict: bool

    @property
    def properties(self) -> dict[str, Any]:
        return self.parameters.get("properties", {})

    @property
    def named(self) -> dict[str, Any]:
        """The properties, and those that are only listed as required."""
        required = map(str, self.parameters.get("required", ()))
        return self.properties | {name: {} for name in required if name not in self.properties}

    def without_ranges(self) -> "Tool":
        """With no patterns or bounds, unless it is strict."""
        return self if self.is_strict else replace(self, parameters=_without_ranges(self.parameters))

    def with_names_only(self) -> "Tool":
        """With parameters that take any value, unless it is strict."""
        required = list(map(str, self.parameters.get("required", ())))
        names = {"properties": {name: {} for name in self.named}, "required": required} if self.named else {}
        return self if self.is_strict else replace(self, parameters=names)

    def alternatives(self, name: str) -> list[dict[str, Any]]:
        """The schemas that a parameter may follow, each of one type as far as that can be told."""
        result = []
        for schema in map(self._resolved, _branches(self._resolved(self.properties.get(name)))):
            kinds = schema.get("type")
            result += [schema | {"type": kind} for kind in kinds] if isinstance(kinds, list) else [schema]
        return result

    def _resolved(self, schema: Any) -> dict[str, Any]:
        match schema:
            case {"$ref": str(reference)} if schema.keys() <= {"$ref", *NOTES}:
                group, _, name = reference.removeprefix("#/").partition("/")
                if isinstance(known := self.parameters.get(group), dict) and isinstance(known.get(name), dict):
                    return known[name]
        return schema if isinstance(schema, dict) else {}


def _without_ranges(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return list(map(_without_ranges, schema)) if isinstance(schema, list) else schema
    result = {key: value for key, value in schema.items() if key not in _RANGES}
    for key, value in result.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):  # Their keys are no keywords.
            result[key] = {name: _without_ranges(item) for name, item in value.items()}
        elif key not in ("const", "enum"):
            result[key] = _without_ranges(value)
    return result


def _branches(schema: dict[str, Any]) -> list[Any]:
    is_union = isinstance(schema.get("anyOf"), list) and schema.keys() <= {"anyOf", *NOTES}
    return schema["anyOf"] if is_union else [schema]


def listed_strings(schema: dict[str, Any]) -> list[str]:
    """The values of a schema that lists them, if all are strings."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) and all(isinstance(value, str) for value in listed) else []


def read_tools(tools: list[dict[str, Any]] | None) -> dict[str, Tool]:
    result: dict[str, Tool] = {}
    for number, item in enumerate(tools or ()):
        match item:
            case {"function": {"name": str(name)} as function} if item.get("type", "function") == "function":
                parameters = function.get("parameters") or {"properties": {}}
            case _:
                raise InvalidRequestError(f"Tool {number} must have the type 'function', and a function with a name.")
        if not re.fullmatch(NAME, name):
            raise InvalidRequestError(f"The name of tool {number} must have 1 to 128 letters, digits or signs of _-.:/")
        if name in result:
            raise InvalidRequestError(f"Two tools are named {name!r}. Rename one.")
        match {"type": "object", "properties": {}, "required": []} | parameters if isinstance(parameters, dict) else 0:
            case {"type": "object", "properties": dict(), "required": list()}:
                result[name] = Tool(name, parameters, bool(function.get("strict")))
            case _:
                raise InvalidRequestError(f"The parameters of the tool {name!r} must be the JSON schema of an object.")
        if is_too_deep(parameters):
            raise InvalidRequestError(f"The parameters of the tool {name!r} are nested more than {MAX_DEPTH} deep.")
    return result


def read_choice(choice: str | dict[str, Any] | None, tools: dict[str, Tool]) -> tuple[dict[str, Tool], bool]:
    """The tools that may be called, and whether one must be."""
    match choice:
        case "none":
            return {}, False
        case None | "auto":
            return tools, False
        case "required" if tools:
            return tools, True
        case "required":
            raise InvalidRequestError("tool_choice='required' needs tools.")
        case {"function": {"name": str(name)}} if name in tools:
            return {name: tools[name]}, True
        case {"function": {"name": str(name)}}:
            raise InvalidRequestError(
                f"tool_choice names {name!r:.130}, which is not in tools.{suggestion(name, tools)}"
            )
    raise InvalidRequestError("tool_choice must be 'none', 'auto', 'required' or one function by name.")

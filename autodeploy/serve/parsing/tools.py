"""Checks a request's `tools` and `tool_choice`."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autodeploy.config.guided_decoding import MAX_DEPTH, is_too_deep
from autodeploy.errors import InvalidRequestError, suggestion
from autodeploy.serve.parsing.value_types import ParameterSchemas

NAME_PATTERN = r"[\w.:/-]{1,128}"
NOTES = {"title", "description", "default", "examples"}  # Keywords that constrain nothing.
_RANGES = {
    "pattern",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
}


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. The arguments of a strict one must follow its schema exactly."""

    name: str
    parameters: dict[str, Any]  # A JSON schema.
    is_strict: bool

    @cached_property
    def schemas(self) -> ParameterSchemas:
        return ParameterSchemas(self.parameters)

    @property
    def properties(self) -> dict[str, Any]:
        return self.parameters.get("properties", {})

    @property
    def all_properties(self) -> dict[str, Any]:
        """The schema's properties, and the names that it only lists as required."""
        required = map(str, self.parameters.get("required", ()))
        return self.properties | {name: {} for name in required if name not in self.properties}

    def without_ranges(self) -> "Tool":
        """Returns the tool with no patterns or bounds in its schema, unless it is strict."""
        if self.is_strict:
            return self
        return replace(self, parameters=_without_ranges(self.parameters))

    def with_names_only(self) -> "Tool":
        """Returns the tool with parameters that take any value, unless it is strict."""
        if self.is_strict:
            return self
        if not self.all_properties:
            return replace(self, parameters={})
        properties: dict[str, Any] = {name: {} for name in self.all_properties}
        required = [str(name) for name in self.parameters.get("required", ())]
        return replace(self, parameters={"properties": properties, "required": required})


@dataclass(frozen=True)
class ToolPolicy:
    """Which tool calls a request permits or demands."""

    has_tools: bool  # Whether it lists any, even if it allows none.
    allowed: dict[str, Tool]  # By name.
    is_required: bool  # The answer must be a call.
    is_single: bool  # The answer may have one call at most.
    is_restricted: bool  # Some of the tools that the model is shown are not allowed.

    @property
    def is_strict(self) -> bool:
        return any(tool.is_strict for tool in self.allowed.values())


def _without_ranges(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_without_ranges, schema))
    if not isinstance(schema, dict):
        return schema
    result = {key: value for key, value in schema.items() if key not in _RANGES}
    for key, value in result.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):  # Their keys are no keywords.
            result[key] = {name: _without_ranges(item) for name, item in value.items()}
        elif key not in ("const", "enum"):
            result[key] = _without_ranges(value)
    return result


def read_tool_policy(
    tools: list[dict[str, Any]] | None, tool_choice: str | dict[str, Any] | None, parallel_tool_calls: bool | None
) -> ToolPolicy:
    """Checks the three fields of OpenAI's chat API, and raises `InvalidRequestError` for one that is not valid."""
    offered = _read_tools(tools)
    allowed, is_required = _read_choice(tool_choice, offered)
    is_named = isinstance(tool_choice, dict) and tool_choice.get("type") != "allowed_tools"
    return ToolPolicy(
        has_tools=bool(offered),
        allowed=allowed,
        is_required=is_required,
        is_single=parallel_tool_calls is False or is_named,
        is_restricted=len(allowed) < len(offered),
    )


def _read_tools(tools: list[dict[str, Any]] | None) -> dict[str, Tool]:
    result: dict[str, Tool] = {}
    for number, item in enumerate(tools or ()):
        match item:
            case {"function": {"name": str(name)} as function} if item.get("type", "function") == "function":
                parameters = function.get("parameters") or {"properties": {}}
            case _:
                raise InvalidRequestError(f"Tool {number} must have the type 'function', and a function with a name.")
        if not re.fullmatch(NAME_PATTERN, name):
            raise InvalidRequestError(f"The name of tool {number} must have 1 to 128 letters, digits or signs of _-.:/")
        if name in result:
            raise InvalidRequestError(f"Two tools are named {name!r}. Rename one.")
        if not _is_object_schema(parameters):
            raise InvalidRequestError(f"The parameters of the tool {name!r} must be the JSON schema of an object.")
        if is_too_deep(parameters):
            raise InvalidRequestError(f"The parameters of the tool {name!r} are nested more than {MAX_DEPTH} deep.")
        result[name] = Tool(name, parameters, is_strict=bool(function.get("strict")))
    return result


def _is_object_schema(schema: Any) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type", "object") == "object"
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(schema.get("required", []), list)
    )


def _read_choice(choice: str | dict[str, Any] | None, tools: dict[str, Tool]) -> tuple[dict[str, Tool], bool]:
    """Returns the tools that may be called, and whether one must be."""
    match choice:
        case "none":
            return {}, False
        case None | "auto":
            return tools, False
        case "required" if tools:
            return tools, True
        case "required":
            raise InvalidRequestError("tool_choice='required' needs tools.")
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
            if mode == "required" and not listed:
                raise InvalidRequestError("allowed_tools in the mode 'required' needs at least one tool.")
            return _chosen(listed, tools), mode == "required"
        case {"type": "allowed_tools"}:
            raise InvalidRequestError("allowed_tools needs a list of 'tools', and the 'mode' 'auto' or 'required'.")
        case {"function": _}:
            return _chosen([choice], tools), True
    raise InvalidRequestError("tool_choice must be 'none', 'auto', 'required', one function by name, or allowed_tools.")


def _chosen(references: list[Any], tools: dict[str, Tool]) -> dict[str, Tool]:
    """Returns the tools that a tool_choice names."""
    chosen = {}
    for reference in references:
        match reference:
            case {"function": {"name": str(name)}} if name in tools:
                chosen[name] = tools[name]
            case {"function": {"name": str(name)}}:
                hint = suggestion(name[:130], tools)
                raise InvalidRequestError(f"tool_choice names {name!r:.130}, which is not in tools.{hint}")
            case _:
                raise InvalidRequestError("tool_choice must name a tool as {'function': {'name': NAME}}.")
    return chosen

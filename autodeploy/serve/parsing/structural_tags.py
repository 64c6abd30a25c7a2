"""Builds the parts of a structural tag that enforce tool calls. The engine compiles the tag into a grammar."""

import json
from typing import Any

from autodeploy.config.guided_decoding import GrammarError
from autodeploy.errors import InvalidRequestError
from autodeploy.serve.parsing.formats import ARGUMENTS, CALL_ID, ToolCallFormat
from autodeploy.serve.parsing.tools import NOTES, Tool

Format = dict[str, Any]  # One node of a structural tag, which its specification calls a format.

_GAP = {"type": "regex", "pattern": r"[ \n]?"}
_XML_STRING = {"type": "any_text", "excludes": ["</parameter>"]}
_MAX_CHARACTERS = 1_000_000  # Far more than the engine compiles, so nothing is lost by giving up there.


class _Budget:
    """Bounds the size of a tag while it is built. In XML, a tool's definitions are repeated for each parameter."""

    def __init__(self) -> None:
        self._left = _MAX_CHARACTERS

    def spend(self, part: Format) -> Format:
        self._left -= len(json.dumps(part, ensure_ascii=False))
        if self._left < 0:
            raise GrammarError("The tools' schemas are too large to be enforced. Send fewer tools, or smaller ones.")
        return part


def sequence(*parts: Format | str) -> Format:
    """Matches the parts one after another. A string stands for itself."""
    elements = []
    for part in parts:
        if isinstance(part, str):
            part = {"type": "const_string", "value": part}
        elements.append(part)
    return {"type": "sequence", "elements": elements}


def either(*parts: Format) -> Format:
    """Matches any one of the parts."""
    return {"type": "or", "elements": list(parts)}


def calls(call_format: ToolCallFormat, tools: list[Tool], is_single: bool) -> Format:
    """Matches one call or more, and nothing else."""
    call = _any_call(call_format, tools)
    if call_format.body == "array":
        return sequence(call_format.begin, _array(call, is_single))
    separator = "" if call_format.body == "named" else "\n"
    return _several(_tag(call_format.begin, call, call_format.end), separator, is_single)


def text_or_calls(call_format: ToolCallFormat, tools: list[Tool], is_single: bool) -> Format:
    """Matches free text in which any call that is begun is a valid one."""
    if not call_format.begin:
        text_without_leading_brace = {"type": "regex", "pattern": r"\s*([^{\s](?s:.*))?"}
        return either(calls(call_format, tools, is_single), text_without_leading_brace)
    body = _any_call(call_format, tools)
    if call_format.body == "array":
        body = _array(body, is_single)
    tag = _tag(call_format.begin, body, call_format.end)
    return {"type": "triggered_tags", "triggers": [call_format.begin], "tags": [tag], "stop_after_first": is_single}


def _tag(begin: str, content: Format, end: str = "") -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _several(tag: Format, separator: str, is_single: bool) -> Format:
    options = {"separator": separator, "at_least_one": True, "stop_after_first": is_single}
    return {"type": "tags_with_separator", "tags": [tag], **options}


def _array(call: Format, is_single: bool) -> Format:
    return sequence(_GAP, "[", _several(_tag("", call), ", ", is_single), "]")


def _any_call(call_format: ToolCallFormat, tools: list[Tool]) -> Format:
    """Matches what stands between the markers of a call of one of these tools."""
    budget = _Budget()
    if call_format.body == "xml":
        return either(*(_xml_call(tool, budget) for tool in tools))
    return either(*(budget.spend(_json_call(call_format, tool)) for tool in tools))


def _json_call(call_format: ToolCallFormat, tool: Tool) -> Format:
    arguments = _arguments_schema(tool)
    if call_format.body == "named":
        call_id = either(sequence(""), sequence(CALL_ID, {"type": "regex", "pattern": "[a-zA-Z0-9]{9}"}))
        return sequence(tool.name, call_id, ARGUMENTS, _json(arguments, tool))
    # With an $id, references inside the arguments still start from the arguments.
    properties = {"name": {"const": tool.name}, call_format.arguments_key: {"$id": "urn:arguments"} | arguments}
    whole = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    if call_format.end:
        return sequence(_GAP, _json(whole, tool), _GAP)
    return _json(whole, tool)


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """Returns the tool's schema. If that only lists properties, it is closed to any others."""
    schema = {"type": "object"} | tool.parameters
    schema.pop("$schema", None)  # Older drafts would ignore the $id that `_json_call` adds.
    if "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "additionalProperties"}:
        schema |= {"properties": tool.all_properties, "additionalProperties": False}
    return schema


def _json(schema: dict[str, Any], tool: Tool) -> Format:
    return {"type": "json_schema", "json_schema": schema | {"x-guidance": {"lenient": not tool.is_strict}}}


def _xml_call(tool: Tool, budget: _Budget) -> Format:
    known = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema", *NOTES}
    _reject_in_xml(tool, tool.parameters.keys() - known)
    names = [name for name, schema in tool.schemas.properties.items() if schema is not False]
    parameters = [budget.spend(_xml_parameter(tool, name)) for name in names]
    if not parameters and tool.schemas.is_open and not tool.is_strict:
        name_and_value = sequence({"type": "regex", "pattern": r"[^<>\n]+>\n"}, _XML_STRING)
        any_parameter = _tag("<parameter=", name_and_value, "\n</parameter>\n")
        parameters = [{"type": "tags_with_separator", "tags": [any_parameter], "separator": ""}]
    return sequence(f"\n<function={tool.name}>\n", *parameters, "</function>\n")


def _xml_parameter(tool: Tool, name: str) -> Format:
    line = sequence(_tag(f"<parameter={name}>\n", _xml_value(tool, name), "\n</parameter>"), "\n")
    if name in tool.schemas.required:
        return line
    return either(line, sequence(""))


def _xml_value(tool: Tool, name: str) -> Format:
    """Matches the value of a parameter. A string stands without quotes, and any other value as JSON."""
    values = tool.schemas.values(name)
    if "string" in values.all_types:
        _reject_in_xml(tool, set(values.string_keywords))
    if "string" in values.types:
        return _XML_STRING
    options = [sequence(text) for text in values.listed_strings]
    other_types = sorted(values.all_types - {"string"})
    if options and not other_types:
        return either(*options)
    schema = tool.schemas.properties[name]
    if options or not isinstance(schema, dict):
        schema = {"allOf": [schema], "type": other_types}
    if '"$ref"' in json.dumps(schema):
        schema = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters} | schema
    return either(*options, _json(schema, tool))


def _reject_in_xml(tool: Tool, keywords: set[str]) -> None:
    if keywords and tool.is_strict:
        raise InvalidRequestError(
            f"This model writes arguments as XML, where {min(keywords)!r} of the tool {tool.name!r} cannot be enforced."
            " Remove it, or turn strict off."
        )

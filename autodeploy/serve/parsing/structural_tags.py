"""Builds the parts of a structural tag that enforce tool calls. The engine compiles the tag into a grammar."""

from typing import Any

from autodeploy.errors import InvalidRequestError
from autodeploy.serve.parsing.formats import ARGUMENTS, CALL_ID, ToolCallFormat
from autodeploy.serve.parsing.tools import NOTES, Tool, listed_strings

Format = dict[str, Any]  # One node of a structural tag, which its specification calls a format.

_GAP = {"type": "regex", "pattern": r"[ \n]?"}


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
    call = either(*(_call(call_format, tool) for tool in tools))
    if call_format.body == "array":
        return sequence(call_format.begin, _array(call, is_single))
    separator = "" if call_format.body == "named" else "\n"
    return _several(_tag(call_format.begin, call, call_format.end), separator, is_single)


def text_or_calls(call_format: ToolCallFormat, tools: list[Tool], is_single: bool) -> Format:
    """Matches free text in which any call that is begun is a valid one."""
    if not call_format.begin:
        text_without_leading_brace = {"type": "regex", "pattern": r"\s*([^{\s](?s:.*))?"}
        return either(calls(call_format, tools, is_single), text_without_leading_brace)
    body = either(*(_call(call_format, tool) for tool in tools))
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


def _call(call_format: ToolCallFormat, tool: Tool) -> Format:
    """Matches what stands between the markers of a call of this tool."""
    if call_format.body == "xml":
        parameters = [_xml_parameter(tool, name) for name in _xml_names(tool)]
        return sequence(f"\n<function={tool.name}>\n", *parameters, "</function>\n")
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
    schema.pop("$schema", None)  # Older drafts would ignore the $id that `_call` adds.
    if "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "additionalProperties"}:
        schema |= {"properties": tool.all_properties, "additionalProperties": False}
    return schema


def _json(schema: dict[str, Any], tool: Tool) -> Format:
    return {"type": "json_schema", "json_schema": schema | {"x-guidance": {"lenient": not tool.is_strict}}}


def _xml_names(tool: Tool) -> list[str]:
    known = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema", *NOTES}
    _reject_in_xml(tool, tool.parameters.keys() - known)
    return list(tool.all_properties)


def _xml_parameter(tool: Tool, name: str) -> Format:
    """Matches one parameter of an XML call. A string stands without quotes, and any other value as JSON."""
    shared = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
    values: list[Format] = []
    for schema in tool.alternatives(name):
        listed = listed_strings(schema)
        if listed:
            values += map(sequence, listed)
        elif schema.get("type") == "string":
            _reject_in_xml(tool, schema.keys() - {"type", *NOTES})
            values.append({"type": "any_text", "excludes": ["</parameter>"]})
        else:
            values.append(_json(shared | schema, tool))
    line = sequence(_tag(f"<parameter={name}>\n", either(*values), "\n</parameter>"), "\n")
    if name in tool.parameters.get("required", ()):
        return line
    return either(line, sequence(""))


def _reject_in_xml(tool: Tool, keywords: set[str]) -> None:
    if keywords and tool.is_strict:
        raise InvalidRequestError(
            f"This model writes arguments as XML, where {min(keywords)!r} of the tool {tool.name!r} cannot be enforced."
            " Remove it, or turn strict off."
        )

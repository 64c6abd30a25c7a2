"""Tool calls as parts of a structural tag, from which the engine makes a grammar."""

from typing import Any

from autodeploy.errors import InvalidRequestError
from autodeploy.serve.parsing.formats import ARGUMENTS, CALL_ID, ToolCallFormat
from autodeploy.serve.parsing.tools import NOTES, Tool, listed_strings

Format = dict[str, Any]

_GAP = {"type": "regex", "pattern": r"[ \n]?"}


def sequence(*parts: Format | str) -> Format:
    elements = [{"type": "const_string", "value": part} if isinstance(part, str) else part for part in parts]
    return {"type": "sequence", "elements": elements}


def either(*parts: Format) -> Format:
    return {"type": "or", "elements": list(parts)}


def calls(form: ToolCallFormat, tools: list[Tool], is_single: bool) -> Format:
    """One call or more, and nothing else."""
    call = either(*(_call(form, tool) for tool in tools))
    if form.body == "array":
        return sequence(form.begin, _array(call, is_single))
    return _several(_tag(form.begin, call, form.end), "" if form.body == "named" else "\n", is_single)


def text_or_calls(form: ToolCallFormat, tools: list[Tool], is_single: bool) -> Format:
    """Free text. A call, once begun, is a valid one."""
    if not form.begin:
        return either(calls(form, tools, is_single), {"type": "regex", "pattern": r"\s*([^{\s](?s:.*))?"})
    call = either(*(_call(form, tool) for tool in tools))
    tag = _tag(form.begin, _array(call, is_single) if form.body == "array" else call, form.end)
    return {"type": "triggered_tags", "triggers": [form.begin], "tags": [tag], "stop_after_first": is_single}


def _tag(begin: str, content: Format, end: str = "") -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _several(tag: Format, separator: str, is_single: bool) -> Format:
    options = {"separator": separator, "at_least_one": True, "stop_after_first": is_single}
    return {"type": "tags_with_separator", "tags": [tag], **options}


def _array(call: Format, is_single: bool) -> Format:
    return sequence(_GAP, "[", _several(_tag("", call), ", ", is_single), "]")


def _call(form: ToolCallFormat, tool: Tool) -> Format:
    """What stands between the markers."""
    if form.body == "xml":
        parameters = [_xml_parameter(tool, name) for name in _xml_names(tool)]
        return sequence(f"\n<function={tool.name}>\n", *parameters, "</function>\n")
    arguments = {"type": "object"} | tool.parameters
    arguments.pop("$schema", None)  # Older drafts would pass over the $id below.
    if "properties" in arguments and not arguments.keys() & {"$ref", "allOf", "anyOf", "oneOf", "additionalProperties"}:
        arguments |= {"properties": tool.named, "additionalProperties": False}  # It takes only what it declares.
    if form.body == "named":
        call_id = either(sequence(""), sequence(CALL_ID, {"type": "regex", "pattern": "[a-zA-Z0-9]{9}"}))
        return sequence(tool.name, call_id, ARGUMENTS, _json(arguments, tool))
    # With an $id, references inside the arguments still start from the arguments.
    properties = {"name": {"const": tool.name}, form.arguments_key: {"$id": "urn:arguments"} | arguments}
    whole = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return sequence(_GAP, _json(whole, tool), _GAP) if form.end else _json(whole, tool)


def _json(schema: dict[str, Any], tool: Tool) -> Format:
    return {"type": "json_schema", "json_schema": schema | {"x-guidance": {"lenient": not tool.is_strict}}}


def _xml_names(tool: Tool) -> list[str]:
    known = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema", *NOTES}
    _reject_in_xml(tool, tool.parameters.keys() - known)
    return list(tool.named)


def _xml_parameter(tool: Tool, name: str) -> Format:
    """A string stands bare, and any other value as JSON."""
    shared = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
    values: list[Format] = []
    for schema in tool.alternatives(name):
        if listed := listed_strings(schema):
            values += map(sequence, listed)
        elif schema.get("type") == "string":
            _reject_in_xml(tool, schema.keys() - {"type", *NOTES})
            values.append({"type": "any_text", "excludes": ["</parameter>"]})
        else:
            values.append(_json(shared | schema, tool))
    line = sequence(_tag(f"<parameter={name}>\n", either(*values), "\n</parameter>"), "\n")
    return line if name in tool.parameters.get("required", ()) else either(line, sequence(""))


def _reject_in_xml(tool: Tool, keywords: set[str]) -> None:
    if keywords and tool.is_strict:
        raise InvalidRequestError(
            f"This model writes arguments as XML, where {min(keywords)!r} of the tool {tool.name!r} cannot be enforced."
            " Remove it, or turn strict off."
        )

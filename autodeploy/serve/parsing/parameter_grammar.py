"""Builds the structural tag for arguments that are written one by one, and so cannot be left to a JSON schema."""

import json
from dataclasses import replace
from typing import Any

from autodeploy.errors import InvalidRequestError
from autodeploy.serve.parsing.description import KeywordParameters, XmlParameters
from autodeploy.serve.parsing.layout import KEY
from autodeploy.serve.parsing.structural_tags import (
    Budget,
    Format,
    any_text,
    either,
    json_value,
    matching,
    optional,
    sequence,
    several,
    tag,
)
from autodeploy.serve.parsing.tools import NOTES, Tool
from autodeploy.serve.parsing.value_types import PYTHON_LITERALS, ValueSet

_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$schema", *_DEFINITIONS, *NOTES}
_MAX_NESTING = 6  # Steps through a schema, after which a value is written as JSON.


def xml_parameters(syntax: XmlParameters, tool: Tool, budget: Budget) -> Format:
    """Matches the arguments of a call."""
    _reject(tool, tool.parameters.keys() - _OBJECT_KEYWORDS, "XML")
    parameters = []
    for name in _names(tool, syntax.is_sorted):
        parameter = sequence(syntax.separator, budget.spend(_xml_parameter(syntax, tool, name)))
        parameters.append(parameter if name in tool.schemas.required else optional(parameter))
    if not parameters and _takes_any(tool):
        before, _, after = syntax.string_begin.partition(KEY)
        value = tag(after, any_text([syntax.end.strip()]), syntax.end)
        return several(sequence(syntax.separator, before, matching(r'[^<>"\n]+'), value), "", at_least_one=False)
    return sequence(*parameters)


def _xml_parameter(syntax: XmlParameters, tool: Tool, name: str) -> Format:
    """Matches one parameter. A string stands without quotes, and any other value as JSON."""
    values = tool.schemas.values(name)
    if "string" in values.all_types:
        _reject(tool, set(values.string_keywords), "XML")
    strings = [sequence(text) for text in values.listed_strings]
    if "string" in values.types:
        strings = [any_text([syntax.end.strip()])]
    others = []
    other_types = sorted(values.all_types - {"string"})
    schema = tool.schemas.properties[name]
    if strings or not isinstance(schema, dict):
        schema = {"allOf": [schema], "type": other_types}
    if other_types or not strings:
        others = [_json(schema, tool), *_python_literals(syntax, values)]

    options = {syntax.string_begin: strings}
    if syntax.other_begin != syntax.string_begin:
        options[syntax.other_begin] = others
    elif "string" not in values.types:
        options[syntax.string_begin] += others
    return either(*(tag(begin.replace(KEY, name), either(*own), syntax.end) for begin, own in options.items() if own))


def keyword_parameters(syntax: KeywordParameters, tool: Tool, budget: Budget, depth: int = _MAX_NESTING) -> Format:
    """Matches the arguments of a call, or the fields of an object that has the same syntax."""
    _reject(tool, tool.parameters.keys() - _OBJECT_KEYWORDS, "keywords")
    names = _names(tool, syntax.is_sorted)
    if not names and _takes_any(tool):
        value = either(json_value({}, is_strict=False), *_quoted_strings(syntax))
        return several(sequence(matching(r"\w+"), syntax.assign, value), syntax.separator, at_least_one=False)
    parameters = []
    for name in names:
        value = _keyword_value(syntax, tool, tool.schemas.properties[name], budget, depth)
        parameters.append(sequence(name + syntax.assign, value))
    is_required = [name in tool.schemas.required for name in names]
    if not any(is_required):
        return optional(_some_of(parameters, syntax.separator, budget)) if names else sequence()
    first = is_required.index(True)
    parts = [optional(parameter, syntax.separator) for parameter in parameters[:first]] + [parameters[first]]
    for parameter, is_needed in zip(parameters[first + 1 :], is_required[first + 1 :], strict=True):
        parts.append((sequence if is_needed else optional)(syntax.separator, parameter))
    return sequence(*parts)


def _some_of(parts: list[Format], separator: str, budget: Budget) -> Format:
    """Matches one or more of the parts in their order. By halving them, it repeats each only log(n) times."""
    if len(parts) == 1:
        return parts[0]
    left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    after_left = [budget.spend(optional(separator, part)) for part in right]
    return either(sequence(_some_of(left, separator, budget), *after_left), _some_of(right, separator, budget))


def _keyword_value(syntax: KeywordParameters, tool: Tool, schema: Any, budget: Budget, depth: int) -> Format:
    """Matches a value in the template's own spelling where that can be enforced, and otherwise in JSON."""
    if syntax.quote_marker and depth:
        nested = _nested_value(syntax, tool, schema, budget, depth - 1)
        if nested:
            return nested
    values = tool.schemas.values_of(schema)
    options = _python_literals(syntax, values)
    if "string" in values.types and not values.string_keywords:
        options += _quoted_strings(syntax)
    elif syntax.quote != '"' and not values.string_keywords:
        plain = [text for text in values.listed_strings if syntax.quote not in text and "\\" not in text]
        options += [sequence(syntax.quote + text + syntax.quote) for text in plain]
    return budget.spend(either(_json(schema if isinstance(schema, dict) else {}, tool), *options))


def _nested_value(syntax: KeywordParameters, tool: Tool, schema: Any, budget: Budget, depth: int) -> Format | None:
    """Matches an array or an object whose strings have markers for quotes. None if the schema is not a simple one."""
    if not isinstance(schema, dict):
        return None
    keywords = schema.keys() - NOTES
    if keywords == {"$ref"} and isinstance(tool.schemas.target(schema), dict):
        return _keyword_value(syntax, tool, tool.schemas.target(schema), budget, depth)
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list) and all(schema["anyOf"]) and schema["anyOf"]:
        return either(*(_keyword_value(syntax, tool, option, budget, depth) for option in schema["anyOf"]))
    if schema.get("type") == "array" and keywords <= {"type", "items"} and isinstance(schema.get("items", {}), dict):
        item = _keyword_value(syntax, tool, schema.get("items", True), budget, depth)
        return sequence("[", several(item, syntax.separator, at_least_one=False), "]")
    has_fields = schema.get("type") == "object" and schema.get("properties") and isinstance(schema["properties"], dict)
    if has_fields and keywords <= _OBJECT_KEYWORDS - set(_DEFINITIONS):
        fields = replace(tool, parameters=_definitions(tool) | schema)
        return sequence("{", keyword_parameters(syntax, fields, budget, depth), "}")
    return None


def _quoted_strings(syntax: KeywordParameters) -> list[Format]:
    """Returns a part for any string in the template's quotes, unless those are JSON's."""
    if syntax.quote_marker:
        return [tag(syntax.quote, any_text([]), syntax.quote)]
    if syntax.quote == "'":
        return [matching(r"'([^'\\]|\\.)*'")]
    return []


def _python_literals(syntax: XmlParameters | KeywordParameters, values: ValueSet) -> list[Format]:
    if not syntax.has_python_literals:
        return []
    return [sequence(word) for word, text in PYTHON_LITERALS.items() if json.loads(text) in values]


def _names(tool: Tool, is_sorted: bool) -> list[str]:
    names = [name for name, schema in tool.schemas.properties.items() if schema is not False]
    return sorted(names, key=str.lower) if is_sorted else names


def _takes_any(tool: Tool) -> bool:
    return tool.schemas.is_open and not tool.is_strict


def _json(schema: dict[str, Any], tool: Tool) -> Format:
    if '"$ref"' in json.dumps(schema):
        schema = _definitions(tool) | schema
    return json_value(schema, tool.is_strict)


def _definitions(tool: Tool) -> dict[str, Any]:
    return {key: tool.parameters[key] for key in _DEFINITIONS if key in tool.parameters}


def _reject(tool: Tool, keywords: set[str], syntax_name: str) -> None:
    if keywords and tool.is_strict:
        raise InvalidRequestError(
            f"This model writes arguments as {syntax_name}, where {min(keywords)!r} of the tool {tool.name!r} cannot be"
            " enforced. Remove it, or turn strict off."
        )

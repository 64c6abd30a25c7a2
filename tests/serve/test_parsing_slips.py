"""Calls that a model writes imperfectly, the types of their arguments, and what parsing them costs."""

import json
import re
import sys

import pytest

from autodeploy.errors import InvalidRequestError
from autodeploy.serve.parsing.reader import Reader
from tests.serve.test_parsing import CALL, TIME, allows, plan, prompt, written
from tests.support.chat_tokenizers import both_ways, loaded, read, tools

ARGUMENTS = {"city": "Oslo", "days": 2}
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)


def offer(parameters, **options):
    return [{"function": {"name": "f", "parameters": parameters, **options}}]


def answer(family, text, offered=None, **options):
    content, reasoning, calls = both_ways(plan(family, offered or tools(), **options), text, is_complete=True)
    return content, reasoning, loaded(calls)


@pytest.mark.parametrize("separator", ["\n", ""], ids=["on lines", "in one line"])
@pytest.mark.parametrize("left_out", range(32))
def test_xml_may_lack_any_of_its_outer_and_closing_tags(left_out, separator):
    lines = XML.split("\n")
    for bit, at in enumerate([9, 8, 7, 4, 0]):
        if left_out >> bit & 1:
            del lines[at]
    text = separator.join(lines)
    call = ("weather", ARGUMENTS)
    assert answer("qwen3.5", f"Well.\n{text}") == ("Well.", "", [call])
    assert answer("qwen3.5", f"{text}\n{text}") == ("", "", [call, call])
    assert answer("qwen3.5", f"{text}\n{XML}") == ("", "", [call, call])


@pytest.mark.parametrize(
    "city",
    [
        "a </parameter> b",
        "a\n</parameter>",
        "a\n</function>\n</tool_call>\nb",
        "Write <parameter=days> first.",
        "a\n<parameter=other>\nb",
        "a\n<parameter=city>\nb",
        "<tool_call> <function=time> <think>",
    ],
)
def test_a_value_may_hold_tags(city):
    calls = [("weather", {"city": city, "days": 2}), ("weather", {"city": city})]
    assert answer("qwen3.5", written("qwen3.5", *calls)) == ("", "", calls)


def test_text_around_a_broken_call_is_kept():
    text = XML.replace("2\n</parameter>", "2") + "\nDone."
    assert answer("qwen3.5", text) == ("Done.", "", [("weather", ARGUMENTS)])
    text = XML.replace("</parameter>", "</parameter> and", 1)
    assert answer("qwen3.5", text) == ("and", "", [("weather", ARGUMENTS)])


def test_nothing_escapes_what_was_enforced():
    bare = XML.removeprefix("<tool_call>\n")
    assert answer("qwen3.5", bare, tools(strict=True)) == (bare, "", [])
    assert answer("qwen3.5", f"{bare}\n{XML}", parallel_tool_calls=False) == (XML, "", [("weather", ARGUMENTS)])
    call = ("weather", {"city": "a\n<parameter=days>\nb"})
    assert answer("qwen3.5", written("qwen3.5", call), tools(strict=True)) == ("", "", [call])
    family = "qwen3 in plain text"
    plans = [plan(family, tools(), parallel_tool_calls=False), plan(family, tools(strict=True))]
    assert [allows(family, made, f"{CALL}</think>Hi", enable_thinking=True) for made in plans] == [True, False]


def test_whitespace_of_any_length_may_surround_a_call():
    space = " \n" * 600
    assert answer("qwen3", f"<think>{space}a{space}</think>b{space}{CALL}{space}") == ("b", "a", [TIME])


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"a": [1, 2,], }', {"a": [1, 2]}),
        ("{'a': 'it\\'s \"b\"', 'c': [True, None]}", {"a": 'it\'s "b"', "c": [True, None]}),
        ('{"a": "one\ntwo\t\\d \\u00e9 \\user"}', {"a": "one\ntwo\t\\d é \\user"}),
        ('{"a": {"b": [1', {"a": {"b": [1]}}),
        ('{"a": "True, ]</tool_call>"}', {"a": "True, ]</tool_call>"}),
    ],
)
def test_slips_in_json_are_mended(text, arguments):
    call = ("time", arguments)
    assert answer("qwen3", f'<tool_call>\n{{"name": "time", "arguments": {text}\n</tool_call>') == ("", "", [call])
    assert answer("ministral", f"[TOOL_CALLS]time[ARGS]{text}" * 2) == ("", "", [call, call])
    assert answer("llama3", f'{{"name": "time", "parameters": {text}') == ("", "", [call])


@pytest.mark.parametrize("text", ['{"a": "Os', '{"a": [1]], "b": 2}', '{"a": 1 < 2}', '{"a": "b "c" d"}'])
def test_json_that_could_mean_several_things_is_not_made_valid(text):
    ((_, arguments),) = both_ways(plan("ministral", tools()), f"[TOOL_CALLS]time[ARGS]{text}", is_complete=True)[2]
    assert text.startswith(arguments)
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


def test_a_json_call_may_lack_its_opening_marker_if_it_has_the_closing_one():
    assert answer("qwen3", "Well. " + CALL.removeprefix("<tool_call>")) == ("Well.", "", [TIME])
    for text in ('Send {"name": "time", "arguments": {}} now.', "Write <function=time> first."):
        assert answer("qwen3", text) == answer("qwen3.5", text) == (text, "", [])


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "ministral"])
def test_a_call_in_the_reasoning_counts_unless_an_answer_follows(family):
    begin, end = ("[THINK]", "[/THINK]") if family == "ministral" else ("<think>", "</think>")
    call = written(family, TIME)
    for ending in ("", f"\n{end}", f"{end}\n\n"):
        assert answer(family, f"{begin}Hm.\n{call}{call}{ending}") == ("", "Hm.", [TIME, TIME])
    assert answer(family, f"{begin}Hm.\n{call} I wait.") == ("", "Hm.I wait.", [TIME])
    draft = re.sub(r"\[\w+]", "", call)  # Special tokens are never shown.
    assert answer(family, f"{begin}Hm.\n{call}{end}No.") == ("No.", f"Hm.\n{draft}", [])
    assert answer(family, f"{begin}Hm.\n{call}{end}{call}") == ("", f"Hm.\n{draft}", [TIME])
    assert both_ways(plan(family, tools()), f"{begin}{call} or") == ("", f"{draft} or", [])
    if family != "ministral":
        opened = prompt(family, enable_thinking=True)
        assert both_ways(plan(family, tools()), call, opened) == ("", "", [("time", "{}")])


TEXT = {"properties": {"a": {"type": "string"}}, "required": ["a"]}


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/A", "$defs": {"A": TEXT}},
        {"allOf": [{"properties": {"a": {"type": ["string", "integer"]}}}, TEXT]},
        {"oneOf": [TEXT, {"properties": {"b": {"type": "integer"}}}]},
        {"additionalProperties": {"type": "string"}},
        {"patternProperties": {"^a": {"type": "string"}}},
        {"properties": {"b": {"type": "string"}, "a": {"$ref": "#/properties/b"}}},
        {"properties": {"a": {"oneOf": [{"type": "string"}, {"type": "null"}]}}},
        {"properties": {"a": {"enum": ["90210", 1, None]}}},
        {"properties": {"a": {"anyOf": [{"const": "90210"}, {"type": "boolean"}]}}},
        {"properties": {"a": {"type": "STRING"}}},
        {"properties": {"a": {"type": ["string", None]}}},
        {"properties": {"a": {"anyOf": [{"pattern": "^[0-9]+$"}, {"type": "null"}]}}},
    ],
    ids=json.dumps,
)
def test_the_grammar_and_the_parser_agree_on_a_string(parameters):
    call = ("f", {"a": "90210"})
    text = written("qwen3.5", call)
    assert allows("qwen3.5", plan("qwen3.5", offer(parameters), "required"), text)
    assert answer("qwen3.5", text, offer(parameters))[2] == [call]


def test_a_mixed_enum_is_enforced_without_quotes():
    made = plan("qwen3.5", offer({"properties": {"a": {"enum": ["x", 1, None]}}}, strict=True), "required")
    texts = [written("qwen3.5", ("f", {"a": value})) for value in ("x", 1, None, '"x"', 2)]
    assert [allows("qwen3.5", made, text) for text in texts] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"enum": ["C"]}, '"C"', "C"),
        ({"type": "object"}, "{1, 2}", "{1, 2}"),
        ({"type": "array"}, "[" * 2000, "[" * 2000),
        ({"anyOf": [{"type": "string"}, {"const": 5}]}, "7", "7"),
        ({"$ref": "#/absent"}, "1,2", "1,2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_odd_values(schema, text, value):
    found = answer("qwen3.5", written("qwen3.5", ("f", {"a": text})), offer({"properties": {"a": schema}}))[2]
    assert found == [("f", {"a": value})]


def allowed(mode, *names):
    listed = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_allowed_tools_are_the_only_ones_that_can_be_called(family):
    texts = ["Hi", written(family, TIME, TIME), written(family, ("weather", ARGUMENTS))]
    for mode, expected in [("auto", [True, True, False]), ("required", [False, True, False])]:
        made = plan(family, tools(), allowed(mode, "time"))
        assert [allows(family, made, text) for text in texts] == expected
    assert read(plan(family, tools(), allowed("auto")), [texts[1]]) == (texts[1], "", [])
    for choice, message in [(allowed("auto", "tim"), "Did you mean"), (allowed("required"), "at least one")]:
        with pytest.raises(InvalidRequestError, match=message):
            plan(family, tools(), choice)


@pytest.mark.parametrize(
    ("family", "start", "unit"),
    [
        ("qwen3", "", " "),
        ("qwen3", "<think>", "<tool_call> "),
        ("qwen3", "<tool_call>", "\n"),
        ("qwen3", "", '<tool_call>{"type"\\"'),
        ("qwen3", "", '{"name": "time", "arguments": '),
        ("qwen3", '<tool_call>{"name": "time", "arguments": {"a": "', "text"),
        ("qwen3.5", "<function=weather><parameter=city>", "</parameter> x <parameter="),
        ("qwen3.5", "", "<function=weather><parameter=city></function>"),
    ],
)
@pytest.mark.parametrize("piece", [4, 10**9], ids=["streamed", "whole"])
def test_the_text_that_is_looked_at_grows_with_the_answer(family, start, unit, piece, monkeypatch):
    sizes = []
    slice_ = Reader.slice

    def counted(*arguments):
        text = slice_(*arguments)
        sizes.append(len(text))
        return text

    monkeypatch.setattr(Reader, "slice", counted)
    totals = []
    for length in (2000, 8000):
        text = start + unit * (length // len(unit))
        read(plan(family, tools()), [text[at : at + piece] for at in range(0, len(text), piece)])
        totals.append(sum(sizes))
        sizes.clear()
    assert totals[1] < 5 * totals[0]


def count_calls(function):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


def test_shared_definitions_are_read_once():
    def parse(size):
        definitions = {f"D{at}": {"anyOf": [{"$ref": f"#/$defs/D{at + 1}"} for _ in range(size)]} for at in range(20)}
        definitions["D20"] = {"type": "string"}
        properties = {f"p{at}": {"$ref": "#/$defs/D0"} for at in range(size)}
        call = ("f", dict.fromkeys(properties, "1"))
        text = written("qwen3.5", call)
        made = plan("qwen3.5", offer({"properties": properties, "$defs": definitions}))
        count = count_calls(lambda: read(made, [text]))
        assert loaded(read(made, [text])[2]) == [call]
        return count

    assert parse(40) < 5 * parse(10)


def test_definitions_that_xml_repeats_are_given_up_early():
    properties = {f"p{at}": {"$ref": "#/$defs/A"} for at in range(1000)}
    parameters = {"properties": properties, "$defs": {"A": {"type": "object", "description": "a" * 100_000}}}
    assert len(plan("qwen3.5", offer(parameters), "required").guided_decoding.structural_tag) < 500_000
    with pytest.raises(InvalidRequestError, match="too large to be enforced"):
        plan("qwen3.5", offer(parameters, strict=True))

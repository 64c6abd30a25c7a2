"""What a real chat template writes for a call reads back as that call."""

import copy
import itertools
import json
import logging
import random
import re
from functools import cache

import pytest
from tokenizers import AddedToken

from autodeploy import OptionError
from autodeploy.serve.parsing import AnswerFormat, formats
from autodeploy.serve.parsing.detection import TemplateProbe
from tests.support import chat_tokenizers, real_templates, tiny
from tests.support.chat_tokenizers import both_ways, loaded, read

QUESTION = [{"role": "user", "content": "Hi"}]
END = re.compile(r"(<\|(im_end|eot_id|call|return|tool_response)\|?>|</s>|<turn\|>|</assistant>)\s*\Z")
CALL_FORMATS = {
    r"qwen2_5(?!_vl)|qwen3(?!_[568]|_coder)|smollm3": formats.HERMES,
    r"qwen3_[568]|qwen3_coder|nemotron_3|lfm3|minicpmv4_7": formats.QWEN_XML,
    r"llama3_[12](?!_v2)": formats.LLAMA3,
    r"mistral_(7b_v0_3|nemo)": formats.MISTRAL,
    r"mistral_(large|medium)": formats.MISTRAL_NAMED,
}
THINKS = (
    r"deepseek(?!v3_v[34])|glm|laguna|lfm2_(2_5|v3)|lfm3|minicpm(5|v4_7)|nemotron|olmo3_think|smollm3"
    r"|qwen3(?!_coder|_vl|_instruct_2507(?!_v2))"
)
QUICK = ["qwen3", "qwen3_5_think", "qwen3_coder_v2", "nemotron_3_nano", "llama3_1", "mistral_medium_3_5", "glm4moe"]
needs_response_templates = pytest.mark.skipif(
    not hasattr(tiny.PreTrainedTokenizerFast, "get_response_parser"), reason="This transformers has none."
)
imports_trl = pytest.mark.heavy

STRINGS = [
    "90210",
    "true",
    "1.10",
    "",
    "  two\n lines \n",
    '"quoted"',
    "{'a': 1}",
    "é \\ \t </parameter> or <parameter=x>",
]
STRING_SCHEMAS = [
    {"type": "string"},
    {"type": ["string", "null"]},
    {"type": "string", "nullable": True},
    {"oneOf": [{"type": "string"}, {"type": "null"}]},
    {"anyOf": [{"anyOf": [{"$ref": "#/$defs/Text"}]}, {"type": "null"}], "default": None, "deprecated": True},
    {"allOf": [{"$ref": "#/$defs/Alias"}, {"maxLength": 99}]},
    {"allOf": [{"type": ["string", "integer"]}, {"type": ["string", "boolean"]}]},
    {"$ref": "#/$defs/Alias", "minLength": 0},
    {"$ref": "#/$defs/Choice/anyOf/0"},
    {"enum": [*STRINGS, 7, None]},
    {"anyOf": [*({"const": text} for text in STRINGS), {"type": "array"}]},
]
OTHERS = [
    ({"type": "integer"}, [0, -12, 10**20]),
    ({"allOf": [{"type": "number"}]}, [1.5, 3, 1e-07]),
    ({"oneOf": [{"type": "boolean"}, {"type": "null"}]}, [True, False, None]),
    ({"$ref": "#/$defs/Choice"}, [None, 4, "four"]),
    ({"enum": ["1", 2, None]}, ["1", 2, None]),
    ({"const": "None"}, ["None"]),
    ({"type": "object"}, [{}, {"a": 1}, {"a": [None, True, "'\"\n"], "b": {"c": "12"}}]),
    ({"type": ["array", "null"]}, [[], ["1", 2, False], None]),
    ({}, [5, "five", '"5"', [5]]),
]
DEFINITIONS = {
    "Text": {"type": "string"},
    "Alias": {"$ref": "#/$defs/Text"},
    "Choice": {"anyOf": [{"type": "string"}, {"type": "integer"}, {"type": "null"}, {"$ref": "#/$defs/Choice"}]},
}
base_tokenizer = cache(tiny.tokenizer)


def cases(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.heavy) for name in names]


def call_format(name):
    return next((found for pattern, found in CALL_FORMATS.items() if re.match(pattern, name)), None)


def tokenizer_of(name, declares=False):
    """A tokenizer with the template and, if asked, with trl's response template and with its tags as tokens."""
    tokenizer = copy.deepcopy(base_tokenizer())
    tokenizer.chat_template = real_templates.template(name)
    if declares:
        from trl.chat_template_utils import add_response_schema

        add_response_schema(tokenizer)
        tags = set(re.findall(r"<\|\w+\|?>|<\w+\|>|</?tool_call>", tokenizer.chat_template))
        tokenizer.add_tokens([AddedToken(tag, special="|" in tag, normalized=False) for tag in sorted(tags)])
    return tokenizer


def offer(properties):
    parameters = {"type": "object", "properties": properties, "$defs": DEFINITIONS}
    return [{"type": "function", "function": {"name": "f", "description": "", "parameters": parameters}}]


def exchange(tokenizer, *calls, **fields):
    """The prompt's tokens, and the text that the model would write after them, without its end token."""
    calls = [{"id": "abcdef123", "type": "function", "function": {"name": "f", "arguments": call}} for call in calls]
    answer = {"role": "assistant", "content": "", **fields}
    if calls:
        answer["tool_calls"] = calls
    prompt = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([*QUESTION, answer], tokenize=False)
    differences = (at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b)
    shared = prompt[: next(differences, None)].removesuffix("<")
    text = END.sub("", whole[len(shared) :])
    if not text.startswith("</think>"):  # Else the prompt opens a reasoning that the history leaves out.
        prompt = shared
    return tokenizer.encode(prompt, add_special_tokens=False), text


def check_round_trips(tokenizer, is_single, strings=STRINGS, others=OTHERS, **options):
    generator = random.Random(0)
    kinds = [(schema, strings) for schema in STRING_SCHEMAS] + others
    properties = {f"p{number}": schema for number, (schema, _) in enumerate(kinds)}
    plan = AnswerFormat(tokenizer, **options).plan(offer(properties))
    for number in range(8):
        call = {f"p{at}": values[(at + number) % len(values)] for at, (_, values) in enumerate(kinds)}
        calls = [call] if is_single else [call, {}]
        prompt, text = exchange(tokenizer, *calls)
        cuts = [0, *sorted(generator.choices(range(len(text)), k=len(text) // 3)), len(text)]
        whole = read(plan, [text], prompt, is_complete=True)
        assert (whole[:2], loaded(whole[2])) == (("", ""), [("f", call) for call in calls])
        assert json.dumps(loaded(whole[2])[0][1], sort_keys=True) == json.dumps(call, sort_keys=True)  # 1 == True
        assert read(plan, [text[a:b] for a, b in itertools.pairwise(cuts)], prompt, is_complete=True) == whole


@pytest.mark.parametrize("name", cases(real_templates.NAMES))
def test_formats_are_found_and_calls_read_back(name):
    tokenizer = tokenizer_of(name)
    probe = TemplateProbe(tokenizer, tokenizer.chat_template)
    assert probe.tool_call_format() == call_format(name)
    reasoning = formats.THINK if re.match(THINKS, name) else None
    if name in ("deepseek_r1_distill_v2_training", "deepseekv3_v2_training"):  # Only their comments name the markers.
        reasoning = None
    if call_format(name) is formats.MISTRAL_NAMED:
        reasoning = formats.MISTRAL_THINK
    assert probe.reasoning_format() == reasoning
    if name.startswith("smollm3"):  # It asks for a format, and writes no calls to read back.
        assert "abc" not in exchange(tokenizer, {"a": "abc"})[1]
    elif call_format(name):
        check_round_trips(tokenizer, call_format(name).is_single)


def test_a_templates_text_does_not_count():
    comment = '{# <tool_call>{"arguments": {}}</tool_call> [TOOL_CALLS] <think></think> #}'
    probe = TemplateProbe(base_tokenizer(), comment + tiny.TEMPLATE)
    assert (probe.tool_call_format(), probe.reasoning_format()) == (None, None)
    template = chat_tokenizers.FAMILIES["qwen3"][0]
    hidden = template.replace("<tool_call>", "{{ '<tool' ~ '_call>' }}").replace("think>", "th' ~ 'ink>")
    probe = TemplateProbe(base_tokenizer(), {"default": tiny.TEMPLATE, "tool_use": hidden, "rag": "[THINK]"})
    assert (probe.tool_call_format(), probe.reasoning_format()) == (formats.HERMES, None)
    assert TemplateProbe(base_tokenizer(), hidden).reasoning_format() == formats.THINK


def test_a_template_that_cannot_write_calls_may_ask_for_a_format():
    asking = '{% if tools %}Answer <tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}'
    template = asking + "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert TemplateProbe(base_tokenizer(), template).tool_call_format() == formats.HERMES


@pytest.mark.parametrize("name", cases(["glm4moe", "gemma4", "gptoss", "inkling", "lfm2_2_5", "muse_spark"]))
def test_a_call_in_an_unknown_format_stays_text_with_a_warning(name, caplog):
    tokenizer = tokenizer_of(name)
    prompt, text = exchange(tokenizer, {"a": "b"})
    with caplog.at_level(logging.WARNING):
        content, _, calls = both_ways(AnswerFormat(tokenizer).plan(offer({})), text, prompt, is_complete=True)
    assert (content, calls) == (text.rpartition("</think>")[2].lstrip("\n"), [])
    assert "format is not known" in caplog.text


@imports_trl
@needs_response_templates
@pytest.mark.parametrize(
    "name",
    cases(["llama3_1", "llama3_2", "qwen3", "qwen3_6", "glm4moe", "glm5", "laguna", "gemma4_v5", "gptoss", "lfm2_v2"]),
)
def test_calls_read_back_under_trls_response_templates(name):
    tokenizer = tokenizer_of(name, declares=True)
    is_single = name.startswith(("llama", "gptoss"))
    if name == "lfm2_v2":  # It does not escape its strings.
        check_round_trips(tokenizer, is_single, STRINGS[:4], OTHERS[:6])
    elif name == "qwen3_6":  # That response template strips values, and ends them at any closing tag.
        check_round_trips(tokenizer, is_single)
        check_round_trips(tokenizer, is_single, STRINGS[:4], tool_parser="response_template")
    else:
        check_round_trips(tokenizer, is_single)
        check_round_trips(tokenizer, is_single, tool_parser="response_template")


@imports_trl
@needs_response_templates
def test_reasoning_streams_and_may_end_in_a_call_under_a_response_template():
    tokenizer = tokenizer_of("glm5", declares=True)
    plan = AnswerFormat(tokenizer).plan(offer({"a": {"type": "string"}}))
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    call = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    assert plan.parser(prompt).feed("Hm", False).reasoning == "Hm"
    assert both_ways(plan, "Hm</think>Yes", prompt) == ("Yes", "Hm", [])
    assert both_ways(plan, f"Hm{call}", prompt) == ("", "Hm", [("f", '{"a": "1"}')])
    broken = call.replace("</arg_value>", "")
    assert both_ways(plan, f"Hm</think>{broken}", prompt, is_complete=True) == (broken, "Hm", [])


@imports_trl
@needs_response_templates
@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("gemma4_v5", ("<|channel>thought\n", "<channel|>")),
        ("gptoss", ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>")),
    ],
)
def test_a_response_template_gives_the_reasoning_markers(name, markers):
    tokenizer = tokenizer_of(name, declares=True)
    plan = AnswerFormat(tokenizer).plan()
    assert plan.reasoning_markers == markers
    prompt, text = exchange(tokenizer, content="Yes", reasoning_content="Hm", thinking="Hm")
    assert both_ways(plan, text, prompt, is_complete=True) == ("Yes", "Hm", [])


@needs_response_templates
def test_a_call_may_close_on_the_end_token():
    tokenizer = copy.deepcopy(base_tokenizer())
    call = {"open_pattern": r"(?P<name>\w+)\(", "close": ")</s>", "content": "json"}
    call["transform"] = {"name": "{name}", "arguments": "{content}"}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": {"tool_calls": call, "content": {}}}
    plan = AnswerFormat(tokenizer).plan(offer({}))
    assert both_ways(plan, 'f({"a": 1})') == ("", "", [("f", '{"a": 1}')])
    assert both_ways(plan, 'f({"a": 1)') == ('f({"a": 1)', "", [])


def test_a_response_template_that_is_asked_for_must_exist():
    with pytest.raises(OptionError, match="needs a tokenizer that has one"):
        AnswerFormat(base_tokenizer(), tool_parser="response_template")

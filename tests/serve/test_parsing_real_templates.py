"""What a real chat template writes for a call reads back as that call."""

import copy
import json
import logging
import re

import pytest
from tokenizers import AddedToken

from autodeploy import LLM, GuidedDecodingParams, OptionError
from autodeploy.serve.parsing import AnswerFormat, formats
from autodeploy.serve.parsing.detection import TemplateProbe
from tests.support import chat_tokenizers, real_templates, server, tiny, written_calls
from tests.support.chat_tokenizers import both_ways, loaded
from tests.support.written_calls import QUESTION, allows, at_any_split, base_tokenizer, exchange

WRITES_CALLS = (
    r"deepseekv(?!3_v3)|diffusion|gemma4|glm|gptoss|inkling|laguna|lfm(3|2_2_5|2_v2)|llama3_[12](?!_v2)|minicpm|muse"
    r"|mistral_(7b|large|medium|nemo)|nemotron|olmo3_instruct|qwen(2_5(?!_vl)|3)|deepseek.*_training"
)
REASONING = {
    r"deepseek(?!v3_v[34])|glm|laguna|lfm2_(2_5|v3)|lfm3|minicpm(5|v4_7)|nemotron|olmo3_think|smollm3": "<think>",
    r"qwen3(?!_coder|_vl|_instruct_2507(?!_v2))": "<think>",
    r"mistral_(large|medium)": "[THINK]",
    r"diffusion|gemma4": "<|channel>thought\n",
    r"gptoss": "<|channel|>analysis<|message|>",
    r"inkling": "<|content_thinking|>",
    r"muse": " to=self<|message|>",
}
QUICK = ["qwen3_5_think", "llama3_1", "mistral_nemo", "glm4moe", "gemma4", "gptoss", "lfm2_2_5", "deepseekv4_1_flash"]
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


def cases(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.heavy) for name in names]


def tokenizer_of(name, declares=False):
    """A tokenizer with the template and, if asked, with trl's response template and with its tags as tokens."""
    tokenizer = written_calls.tokenizer_of(real_templates.template(name))
    if declares:
        from trl.chat_template_utils import add_response_schema

        add_response_schema(tokenizer)
        tags = set(re.findall(r"<\|\w+\|?>|<\w+\|>|</?tool_call>", tokenizer.chat_template))
        tokenizer.add_tokens([AddedToken(tag, special="|" in tag, normalized=False) for tag in sorted(tags)])
    return tokenizer


def offer(properties):
    parameters = {"type": "object", "properties": properties, "$defs": DEFINITIONS}
    return [{"type": "function", "function": {"name": "f", "description": "", "parameters": parameters}}]


def check_round_trips(tokenizer, is_single, strings=STRINGS, others=OTHERS, **options):
    kinds = [(schema, strings) for schema in STRING_SCHEMAS] + others
    properties = {f"p{number}": schema for number, (schema, _) in enumerate(kinds)}
    plan = AnswerFormat(tokenizer, **options).plan(offer(properties))
    for number in range(8):
        call = {f"p{at}": values[(at + number) % len(values)] for at, (_, values) in enumerate(kinds)}
        calls = [call] if is_single else [call, {}]
        prompt, text = exchange(tokenizer, *(("f", call) for call in calls))
        whole = at_any_split(plan, text, prompt)
        assert (whole[:2], loaded(whole[2])) == (("", ""), [("f", call) for call in calls])
        assert json.dumps(loaded(whole[2])[0][1], sort_keys=True) == json.dumps(call, sort_keys=True)  # 1 == True


@pytest.mark.parametrize("name", cases(real_templates.NAMES))
def test_formats_are_found_and_calls_read_back(name):
    tokenizer = written_calls.tokenizer_of(real_templates.template(name), has_tokens=True)
    probe = TemplateProbe(tokenizer, tokenizer.chat_template)
    reasoning = next((begin for pattern, begin in REASONING.items() if re.match(pattern, name)), None)
    if name in ("deepseek_r1_distill_v2_training", "deepseekv3_v2_training"):  # Only their comments name the markers.
        reasoning = None
    assert (probe.reasoning_format and probe.reasoning_format.begin) == reasoning
    assert bool(probe.call_format) == bool(re.match(WRITES_CALLS, name))
    if probe.call_format and not re.match("deepseek(_r1|v3_v3)", name):  # These write calls only if content is None.
        written_calls.check_reading(tokenizer)
        written_calls.check_grammar(tokenizer)


@pytest.mark.parametrize(
    "name",
    cases(
        ["qwen3_5_think", "qwen3_coder_v2", "glm5", "gemma4_v5", "minicpm5", "muse_spark", "lfm2_v2", "olmo3_instruct"]
    ),
)
def test_values_read_back_under_any_schema(name):
    check_round_trips(tokenizer_of(name), is_single=False)


@pytest.mark.parametrize("name", cases(["gptoss", "gemma4_v5", "inkling", "muse_spark", "glm5"]))
def test_reasoning_is_split_from_content_in_a_response_format(name):
    tokenizer = written_calls.tokenizer_of(real_templates.template(name), has_tokens=True)
    answer_format = AnswerFormat(tokenizer)
    guided = GuidedDecodingParams(json={"type": "object", "required": ["n"]})
    for content, is_allowed in [('{"n": 4}', True), ("4", False)]:
        prompt, text = exchange(tokenizer, content=content, reasoning_content="Hm", thinking="Hm")
        text = text.removesuffix("<|end_message|>")  # A grammar leaves only the end token to follow its JSON.
        for plan in answer_format.plan(guided=guided), answer_format.plan(offer({}), guided=guided):
            assert allows(tokenizer, plan, text, prompt) == is_allowed
            assert at_any_split(plan, text, prompt) == (content, "Hm", [])
        assert at_any_split(answer_format.plan(), text, prompt) == (content, "Hm", [])


@pytest.fixture(scope="module")
def harmony():
    tokenizer = written_calls.tokenizer_of(real_templates.template("gptoss"), has_tokens=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|constrain|>"]})
    return tokenizer, AnswerFormat(tokenizer), exchange(tokenizer, content="4")[0]


THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
TIME = ("get.time", "{}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel|>final<|message|>4", ("4", "Hm", [])),
        ("<|channel|>final <|constrain|>json<|message|>4", ("4", "Hm", [])),
        (f"{THOUGHT}<|channel|>final<|message|>4", ("4", "HmHm", [])),
        ("<|channel|>commentary to=functions.get.time <|constrain|>json<|message|>{}", ("", "Hm", [TIME])),
        ("<|channel|>analysis to=functions.get.time code<|message|>{}", ("", "Hm", [TIME])),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.get.time<|message|>{}",
            ("Wait.", "Hm", [TIME]),
        ),
        ("<|channel|>commentary to=functions.other<|message|>{}", ("commentary to=functions.other{}", "Hm", [])),
        ("<|channel|>final", ("", "Hm", [])),
        (" to=functions.get", ("", "Hm", [])),
    ],
)
def test_the_fields_of_a_header_may_have_any_order(harmony, text, expected):
    _, answer_format, prompt = harmony
    plan = answer_format.plan(written_calls.tools())
    assert not plan.skip_special_tokens
    assert both_ways(plan, THOUGHT + text, prompt) == expected


def test_a_grammar_lets_the_model_choose_a_channel(harmony):
    tokenizer, answer_format, prompt = harmony
    texts = ["<|channel|>final<|message|>4", "<|channel|>commentary to=functions.get.time json<|message|>{}", "4"]
    for choice, expected in [("auto", [True, True]), ("required", [False, True]), ("none", [True, False])]:
        plan = answer_format.plan(written_calls.tools(strict=True), choice)
        for thought in ("", THOUGHT):
            assert [allows(tokenizer, plan, thought + text, prompt) for text in texts] == [*expected, False]
    continued = answer_format.plan(written_calls.tools(strict=True), prefill="It is")
    assert allows(tokenizer, continued, " 4", prompt)
    assert continued.parser(prompt).feed(" 4, ", False).content == " 4,"


@pytest.mark.heavy
def test_channels_over_http(harmony, tmp_path):
    tokenizer = harmony[0]
    checkpoint = tiny.save(tmp_path, vocab_size=288, max_position_embeddings=1024)
    with LLM(checkpoint, tokenizer=tokenizer, mode="transformers") as llm, server.thread(llm) as served:
        for options in ({}, {"response_format": {"type": "json_object"}}, {"stop": "m"}):
            with server.saying(llm, THOUGHT + '<|channel|>final<|message|>{"n": 4}'):
                message = served.post("/v1/chat/completions", messages=QUESTION, **options)["choices"][0]["message"]
            assert (message["reasoning_content"], message["content"]) == ("Hm", '{"n": 4}')
        with server.saying(llm, THOUGHT + "<|channel|>commentary to=functions.get.time json<|message|>{}"):
            reply = served.post("/v1/chat/completions", messages=QUESTION, tools=written_calls.tools(strict=True)[1:])
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"] == {"name": "get.time", "arguments": "{}"}


def test_nested_values_are_enforced_in_the_templates_own_syntax():
    tokenizer = written_calls.tokenizer_of(real_templates.template("gemma4_v5"), has_tokens=True)
    plan = AnswerFormat(tokenizer).plan(written_calls.tools(strict=True))
    name, good = written_calls.CALLS[0]
    for change in [{}, {"who": {}}, {"who": {"name": "Al"}}, {"stops": [1]}, {"who": {"age": "1"}}]:
        prompt, text = exchange(tokenizer, (name, good | change))
        assert allows(tokenizer, plan, text, prompt) == (change not in [{"stops": [1]}, {"who": {"age": "1"}}])


def test_a_templates_text_does_not_count():
    comment = '{# <tool_call>{"arguments": {}}</tool_call> [TOOL_CALLS] <think></think> #}'
    probe = TemplateProbe(base_tokenizer(), comment + tiny.TEMPLATE)
    assert (probe.call_format, probe.reasoning_format) == (None, None)
    template = chat_tokenizers.FAMILIES["qwen3"][0]
    hidden = template.replace("<tool_call>", "{{ '<tool' ~ '_call>' }}").replace("think>", "th' ~ 'ink>")
    probe = TemplateProbe(base_tokenizer(), {"default": tiny.TEMPLATE, "tool_use": hidden, "rag": "[THINK]"})
    assert (probe.call_format, probe.reasoning_format) == (formats.HERMES, None)
    assert TemplateProbe(base_tokenizer(), hidden).reasoning_format == formats.THINK


def test_a_template_that_cannot_write_calls_may_ask_for_a_format():
    asking = '{% if tools %}Answer <tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}'
    template = asking + "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert TemplateProbe(base_tokenizer(), template).asked_call_format(()) == formats.HERMES


def test_a_call_in_an_unknown_format_stays_text_with_a_warning(caplog):
    with caplog.at_level(logging.INFO):
        plan = AnswerFormat(tokenizer_of("lfm2")).plan(offer({}))
    assert both_ways(plan, "[f()]", is_complete=True) == ("[f()]", "", [])
    assert "Tool calls: no format was found" in caplog.text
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
        check_round_trips(tokenizer, is_single, STRINGS[:4], OTHERS[:6], tool_parser="response_template")
    elif name == "qwen3_6":  # That response template strips values, and ends them at any closing tag.
        check_round_trips(tokenizer, is_single, STRINGS[:4], tool_parser="response_template")
    else:
        check_round_trips(tokenizer, is_single, tool_parser="response_template")


@imports_trl
@needs_response_templates
def test_reasoning_streams_and_may_end_in_a_call_under_a_response_template():
    tokenizer = tokenizer_of("glm5", declares=True)
    plan = AnswerFormat(tokenizer, tool_parser="response_template").plan(offer({"a": {"type": "string"}}))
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
    plan = AnswerFormat(tokenizer, tool_parser="response_template").plan()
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

"""Tool calls and reasoning: what is read from a text, and what the grammars let a model write."""

import json
import random
import re
from functools import cache

import pytest

from autodeploy import LLM, GuidedDecodingParams, OptionError, SamplingParams
from autodeploy.engine.structured_output.grammar import GrammarCompiler, GrammarMatcher
from autodeploy.errors import InvalidRequestError
from autodeploy.serve.parsing import AnswerFormat
from tests.support import chat_tokenizers, tiny
from tests.support.chat_tokenizers import both_ways, loaded, read, tools

tokenizer = cache(chat_tokenizers.tokenizer)
QUESTION = [{"role": "user", "content": "Hi"}]
OSLO = ("weather", {"city": 'Os"}\\lø\n 12', "unit": "C", "days": 2})
TIME = ("time", {})
CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
NUMBER = GuidedDecodingParams(json={"properties": {"n": {"type": "integer"}}, "required": ["n"], "type": "object"})
HAS_TEMPLATES = hasattr(tiny.PreTrainedTokenizerFast, "get_response_parser")


def plan(family, *arguments, **options):
    return AnswerFormat(tokenizer(family)).plan(*arguments, **options)


def prompt(family, **options):
    return tokenizer(family).apply_chat_template(QUESTION, add_generation_prompt=True, **options)["input_ids"]


def written(family, *calls, content=""):
    """An answer as the family's template writes it."""
    if family == "unknown":
        return "\n".join(
            json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls
        )
    if family == "llama3" and len(calls) > 1:  # Its template refuses.
        return "".join(written(family, call) for call in calls)
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    render = tokenizer(family).apply_chat_template
    whole = render([*QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}], tokenize=False)
    return whole.removeprefix(render(QUESTION, tokenize=False, add_generation_prompt=True)).removesuffix("<|im_end|>")


def allows(family, plan, text, **options):
    grammar = GrammarCompiler(tokenizer(family), 0, False).compile(plan.guided_decoding, prompt(family, **options))
    matcher = GrammarMatcher(grammar).ll_matcher
    for token in tokenizer(family).encode(text, add_special_tokens=False):
        if not matcher.compute_logit_bias()[token]:
            return False
        assert matcher.consume_token(token)
    return matcher.is_accepting()


@pytest.mark.parametrize("family", chat_tokenizers.FAMILIES)
def test_calls_are_read_as_the_template_writes_them(family):
    calls = [OSLO] if family == "llama3" else [OSLO, TIME]
    before = "" if family in ("llama3", "unknown") else "Let me see."
    content, reasoning, found = both_ways(plan(family, tools()), written(family, *calls, content=before))
    assert (content, reasoning, loaded(found)) == (before, "", calls)


@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        ("qwen3", '<tool_call>{"arguments": {"days": 1}, "name": "weather"}</tool_call>', [("weather", {"days": 1})]),
        ("qwen3", '<tool_call>{"name": "time", "arguments": "{}"}</tool_call>\n', [TIME]),
        ("qwen3", '<tool_call>{"name": "time", "arguments": {}</tool_call>', [TIME]),
        (
            "llama3",
            '<|python_tag|>{"type": "function", "name": "time", "parameters": {}}; {"name": "time"}',
            [TIME] * 2,
        ),
        ("mistral", '[TOOL_CALLS] [{"name": "time", "arguments": {}, "id": "abcDEF123"}]', [TIME]),
        ("ministral", "[TOOL_CALLS]time[CALL_ID]abcDEF123[ARGS]{}", [TIME]),
    ],
)
def test_other_spellings_of_a_call(family, text, calls):
    content, _, found = both_ways(plan(family, tools()), text)
    assert (content, loaded(found)) == ("", calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", " Write <tool_call> and then\n</tool_call>, or <tool_ca"),
        ("qwen3", 'So:\n<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>\n'),
        ("qwen3", '<tool_call>\n{"name": "wea'),
        ("qwen3", "A <think> in the middle </think> is text. "),
        ("qwen3.5", "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
        ("llama3", '{"name": "time", "age": 3}'),
        ("llama3", 'Send {"name": "time", "parameters": {}}'),
    ],
)
def test_what_only_looks_like_a_call_stays_text(family, text):
    assert both_ways(plan(family, tools()), text) == (text, "", [])


@pytest.mark.parametrize("family", chat_tokenizers.FAMILIES)
def test_a_call_that_is_cut_short_keeps_its_arguments(family):
    text = written(family, ("weather", {"city": "Oslo"}))
    assert both_ways(plan(family, tools()), text[: text.index("lo")]) == ("", "", [("weather", '{"city": "Os')])


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = plan("qwen3", tools()).parser([])
    assert parser.feed("<think>\nHm", False).reasoning == "Hm"
    assert parser.feed("</think>\n\nWell <", False).content == "Well"
    (first,) = parser.feed('tool_call>{"name": "weather", "arguments": {"ci', False).tool_calls
    assert (first.name, first.arguments) == ("weather", '{"ci')
    assert [call.arguments for call in parser.feed('ty": ', False).tool_calls] == ['ty": ']


def test_mistral_has_short_ids_and_shows_no_special_token():
    made = plan("mistral", tools())
    assert not made.skip_special_tokens
    assert plan("mistral").skip_special_tokens
    assert both_ways(made, "a[INST]b[TOOL_CALLS]c[IN") == ("abc[IN", "", [])
    ids = [call.id for call in made.parser([]).feed(written("mistral", TIME, TIME), True).tool_calls]
    assert len({found for found in ids if re.fullmatch("[a-zA-Z0-9]{9}", found)}) == 2


def test_xml_values_get_the_types_of_the_schema():
    properties = {"a": {"type": "string"}, "b": {"type": "boolean"}, "c": {"type": ["string", "null"]}, "d": {}}
    offered = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    text = written("qwen3.5", ("f", {"a": "12", "b": "True", "c": None, "d": [1]}), ("f", {"c": " 1 \n"}))
    expected = [("f", {"a": "12", "b": True, "c": None, "d": [1]}), ("f", {"c": " 1 \n"})]
    assert loaded(both_ways(plan("qwen3.5", offered), text)[2]) == expected


@pytest.mark.parametrize("family", ["qwen3", "qwen3 in plain text"])
def test_the_prompt_decides_where_reasoning_starts(family):
    thought = f"Maybe {CALL}"
    made = plan(family, tools())
    for text, options in [(f"<think>\n{thought}", {}), (thought, {"enable_thinking": True})]:
        assert both_ways(made, f"{text}\n</think>\n\nNo.", prompt(family, **options)) == ("No.", thought, [])
        assert both_ways(made, text, prompt(family, **options)) == ("", "Maybe", [("time", "{}")])
    assert both_ways(made, "<think>a", prompt(family, enable_thinking=False)) == ("<think>a", "", [])


def declared(**fields):
    """In the form of Gemma 4, which no chat template here gives away."""
    result = tiny.tokenizer()
    result.add_special_tokens({"extra_special_tokens": ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]})
    vars(result).update(fields)
    return AnswerFormat(result)


def with_template():
    call = {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>", "content": "json"}
    call |= {"repeats": True, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
    fields = {"thinking": {"open": "<|channel>thought\n", "close": "<channel|>"}, "tool_calls": call, "content": {}}
    return declared(response_template={"start_anchor": "assistant:", "fields": fields})


def with_schema():
    function = {"name": {"type": "string", "x-regex": r"^(\w+)"}}
    function["arguments"] = {"type": "object", "x-regex": r"(\{.*)", "x-parser": "json", "additionalProperties": {}}
    calls = {"type": "array", "x-regex-iterator": r"<\|tool_call>call:(.*?)<tool_call\|>"}
    calls["items"] = {"type": "object", "properties": {"function": {"type": "object", "properties": function}}}
    pattern = r"^(<\|channel>thought\n(?P<thinking>.*?)<channel\|>)?(?P<content>.*?)(?P<tool_calls><\|tool_call>.*)?$"
    properties = {"thinking": {"type": "string"}, "content": {"type": "string"}, "tool_calls": calls}
    return declared(response_schema={"type": "object", "x-regex": pattern, "properties": properties})


def own_format():
    return with_template() if HAS_TEMPLATES else with_schema()


def test_the_tokenizers_own_declaration_is_used():
    own = own_format()
    call = "<|tool_call>call:time{}<tool_call|>"
    text = f"<|channel>thought\nHm<channel|>Well<turn>{call}{call}"
    assert both_ways(own.plan(tools()), text) == ("Well", "Hm", [("time", "{}")] * 2)
    assert both_ways(own.plan(tools(), parallel_tool_calls=False), text)[2] == [("time", "{}")]
    assert both_ways(own.plan(tools()), "Well <|tool_call>call:other{}<tool_call|>!") == ("Well call:other{}!", "", [])
    assert both_ways(own.plan(tools()), '<|tool_call>call:time{"a') == ('call:time{"a', "", [])
    assert own.plan().parser([]).feed("Hello", False).content == "Hello"
    assert read(own.plan(tools(), "required"), [written("unknown", TIME)])[2] == [("time", "{}")]
    with pytest.raises(InvalidRequestError, match="read but not enforced"):
        own.plan(tools(strict=True))


@pytest.mark.parametrize("family", [*chat_tokenizers.FAMILIES, "declared"])
def test_any_chunking_of_any_text_gives_the_same_answer(family):
    if family == "declared":
        made = own_format().plan(tools())
        sample = '<|channel>thought\na<channel|>b<|tool_call>call:time{"a": 1}<tool_call|>'
    else:
        made = plan(family, tools())
        sample = written(family, OSLO, TIME)
    noise = ["<think>", "</think>", "[THINK]", "[/THINK]", "<s>", "\n", " ", "x", "{", "}", '"', "\\", ";", "<", "["]
    noise += ["</parameter>", "<parameter=days>", "</function>", "<function=time>", "'", ",", "Tr", "\x1c"]
    generator = random.Random(0)
    num_calls = 0
    for _ in range(250):
        text = sample
        for _ in range(generator.randrange(4)):
            at = generator.choice([0, generator.randrange(len(text) + 1)])
            other = generator.randrange(len(text) + 1)
            text = text[:at] + generator.choice([*noise, sample]) + text[generator.choice([at, at, other]) :]
        cuts = sorted(generator.choices(range(len(text) + 1), k=generator.randrange(12)))
        is_complete = generator.random() < 0.5
        whole = both_ways(made, text, is_complete=is_complete)
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert read(made, pieces, is_complete=is_complete) == whole, text
        num_calls += bool(whole[2])
    assert 60 < num_calls < 240


@pytest.mark.parametrize("family", chat_tokenizers.FAMILIES)
def test_a_required_or_named_call_is_enforced_in_the_models_own_format(family):
    required = plan(family, tools(), "required")
    one = written(family, OSLO)
    two = written(family, OSLO, TIME)
    assert allows(family, required, one)
    assert allows(family, required, two) == (family != "llama3")
    wrong = [("other", {}), ("weather", {}), ("weather", {"city": "a", "unit": "K"}), ("time", {"a": 1})]
    assert not any(allows(family, required, text) for text in ["", "Hi", *(written(family, call) for call in wrong)])
    for single in plan(family, tools(), "required", False), plan(family, tools(), {"function": {"name": "weather"}}):
        assert [allows(family, single, text) for text in (one, two)] == [True, False]
    assert not allows(family, single, written(family, TIME))


@pytest.mark.parametrize("family", chat_tokenizers.FAMILIES)
def test_auto_is_free_but_for_what_was_asked(family):
    assert plan(family, tools()).guided_decoding is None
    before = "" if family in ("llama3", "unknown") else "a < b [c]"
    good, bad = (written(family, call, content=before) for call in (OSLO, ("weather", {"city": "a", "days": "x"})))
    strict = plan(family, tools(strict=True))
    single = plan(family, tools(), parallel_tool_calls=False)
    assert [allows(family, strict, text) for text in ("a < b [c]", good, bad)] == [True, True, False]
    assert [allows(family, single, text) for text in ("Hi", good, written(family, TIME, TIME))] == [True, True, False]
    formatted = plan(family, tools(), guided=NUMBER)
    assert [allows(family, formatted, text) for text in ('{"n": 1}', written(family, OSLO), "Hi")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("family", ["qwen3", "qwen3 in plain text"])
@pytest.mark.parametrize(("options", "body"), [({"guided": NUMBER}, '{"n": 1}'), ({"tool_choice": "required"}, CALL)])
def test_a_grammar_starts_after_the_reasoning(family, options, body):
    made = plan(family, tools(), **options)
    texts = [body, f"<think>\na < b\n</think>\n\n{body}", f"a < b\n</think>\n\n{body}", "<think>a</think>No", "No"]
    assert [allows(family, made, text) for text in texts] == [True, True, False, False, False]
    assert [allows(family, made, texts[at], enable_thinking=True) for at in (0, 2, 4)] == [False, True, False]
    assert [allows(family, made, text, enable_thinking=False) for text in texts[:3]] == [True, False, False]


def test_none_neither_reads_nor_allows_a_call():
    made = plan("qwen3", tools(), "none")
    assert read(made, [CALL]) == (CALL, "", [])
    assert [allows("qwen3", made, text) for text in ("<think>a</think>Hi", CALL)] == [True, False]


def test_content_under_a_grammar_is_left_as_it_is():
    text = '{"n": "<s>[TOOL_CALLS]time[ARGS]{}"}'
    assert both_ways(plan("ministral", tools(), guided=NUMBER), f"[THINK]a[/THINK]{text}") == (text, "a", [])


@pytest.mark.parametrize("draft", [*(f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7)), None])
@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "ministral"])
def test_references_start_from_the_tools_parameters(family, draft):
    properties = {"a": {"$ref": "#/definitions/N"}}
    parameters = {
        "properties": properties,
        "definitions": {"N": {"type": "array", "items": {"$ref": "#/definitions/N"}}},
    }
    function = {"name": "f", "strict": True, "parameters": parameters | ({"$schema": draft} if draft else {})}
    made = plan(family, [{"function": function}], "required")
    assert [allows(family, made, written(family, ("f", {"a": value}))) for value in ([[]], [1])] == [True, False]


@pytest.mark.parametrize("family", ["qwen3", "ministral"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "integer"}}, "required": ["a", "b"]},
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "$ref": "#/definitions/A",
            "definitions": {"A": {"required": ["a", "b"]}},
        },
    ],
    ids=["a name that is only required", "a reference at the top"],
)
def test_other_ways_to_name_parameters(family, parameters):
    made = plan(family, [{"function": {"name": "f", "parameters": parameters}}], "required")
    assert [allows(family, made, written(family, ("f", call))) for call in ({"a": 1, "b": 2}, {"a": 1})] == [
        True,
        False,
    ]


def test_a_prefill_may_break_off_in_the_reasoning():
    made = plan("qwen3", guided=NUMBER, prefill="<think>\nOkay,")
    assert both_ways(made, ' so</think>{"n": 1}') == ('{"n": 1}', " so", [])
    assert [allows("qwen3", made, text) for text in (' so</think>{"n": 1}', '{"n": 1}')] == [True, False]
    for prefill in ("<think>a</think>So", "Write <think> and"):
        assert both_ways(plan("qwen3", prefill=prefill), " b") == (" b", "", [])


def test_only_a_strict_tool_needs_every_keyword_enforced():
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    text = written("qwen3", ("f", {"a": [1]}))
    assert allows("qwen3", plan("qwen3", [{"function": function}], "required"), text)
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        allows("qwen3", plan("qwen3", [{"function": function | {"strict": True}}]), text)
    function = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "string", "pattern": "a"}}}}
    with pytest.raises(InvalidRequestError, match="XML, where 'pattern'"):
        plan("qwen3.5", [{"function": function}])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, "required"), "needs tools"),
        ((tools(), {"function": {"name": "wether"}}), "Did you mean 'weather'"),
        ((tools(), "any"), "tool_choice must be"),
        ((tools() * 2,), "Two tools"),
        (([{"type": "web_search"}],), "type 'function'"),
        (([{"function": {"name": 'a"b'}}],), "name of tool 0"),
        (([{"function": {"name": "a", "parameters": {"type": "string"}}}],), "schema of an object"),
        ((tools(), "required", None, GuidedDecodingParams(structural_tag="{}")), "structural tag"),
    ],
)
def test_what_cannot_work_is_rejected(arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        plan("qwen3", *arguments)


def test_parsers_by_name():
    named = AnswerFormat(tiny.tokenizer(), tool_parser="Qwen3", reasoning_parser="deepseek-r1").plan(tools())
    assert read(named, [f"<think>a</think>{CALL}"]) == ("", "a", [("time", "{}")])
    for option in {"tool_parser": "kimi_k0"}, {"reasoning_parser": "gpt_oss"}:
        with pytest.raises(OptionError, match="{}='{}' is not supported".format(*next(iter(option.items())))):
            AnswerFormat(tiny.tokenizer(), **option)


def answers(llm, made, messages, **params):
    params = SamplingParams(
        guided_decoding=made.guided_decoding, skip_special_tokens=made.skip_special_tokens, **params
    )
    result = llm.generate(messages, params, use_tqdm=False)
    assert {output.finish_reason for output in result.outputs} == {"stop"}
    return [read(made, [output.text], result.prompt_token_ids) for output in result.outputs]


def test_a_model_with_random_weights_makes_valid_calls_in_every_format(tmp_path):
    parameters = {"properties": {"unit": {"enum": ["C", "F"]}, "hot": {"type": "boolean"}}, "required": ["unit", "hot"]}
    offered = [{"function": {"name": "f", "parameters": parameters}}]
    shared = chat_tokenizers.tokenizer("ministral")
    shared.add_tokens(["<tool_call>", "</tool_call>"])
    with LLM(tiny.save(tmp_path, vocab_size=280), tokenizer=shared, mode="transformers") as llm:
        for template, *_ in chat_tokenizers.FAMILIES.values():
            made = AnswerFormat(shared, re.sub("think>|THINK]", "", template)).plan(offered, "required", False)
            for content, _, calls in answers(llm, made, "Hi", max_tokens=390, temperature=1, seed=1, n=2):
                ((name, arguments),) = loaded(calls)
                assert (content, name, type(arguments["hot"])) == ("", "f", bool)
                assert arguments["unit"] in ("C", "F")


@pytest.mark.heavy
def test_a_real_model_fills_in_calls_and_schemas():
    question = {"messages": [{"role": "user", "content": "What is the weather in Paris? Answer in JSON."}]}
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    guided = GuidedDecodingParams(json=schema | {"additionalProperties": False})
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_seq_len=512) as llm:
        for name in (None, "hermes", "qwen3_coder", "llama3_json", "mistral"):
            offered = [{"function": {"name": "weather", "parameters": schema}}]
            made = AnswerFormat(llm.tokenizer, tool_parser=name).plan(offered, {"function": {"name": "weather"}})
            ((content, _, calls),) = answers(llm, made, question, max_tokens=100)
            ((called, arguments),) = loaded(calls)
            assert (content, called, list(arguments)) == ("", "weather", ["city"]), name
            assert "Paris" in arguments["city"]  # It has not learnt XML, and may put tags of its own around the word.
        ((content, _, _),) = answers(llm, AnswerFormat(llm.tokenizer).plan(guided=guided), question, max_tokens=100)
        assert json.loads(content) == {"city": "Paris"}

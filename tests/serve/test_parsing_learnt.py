"""Formats that are learnt from small templates, in the shapes that no template of `trl` has."""

import json
import logging
import random

import jsonschema_rs
import pytest
import regex

from autodeploy import OptionError
from autodeploy.engine.structured_output.grammar import GrammarCompiler, GrammarMatcher
from autodeploy.inputs.chat import Chat, normalize_message
from autodeploy.inputs.chat_template import ChatTemplate
from autodeploy.serve.parsing import AnswerFormat, layout
from autodeploy.serve.parsing.reader import Reader
from tests.support import real_templates, written_calls
from tests.support.chat_tokenizers import both_ways, loaded, read
from tests.support.written_calls import allows, exchange, tools

TURNS = (
    "{{ tools | tojson if tools }}ASK{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}BEGIN{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}END{% endif %}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
JSON = "{{ f.arguments | tojson }}"
EACH = "{% for key, value in f.arguments.items() %}"
COMMA = "{{ ', ' if not loop.last }}"
BARE = "{{ value if value is string else value | tojson }}"


def template(begin="", call="", end="", ask=""):
    return TURNS.replace("CALL", call).replace("BEGIN", begin).replace("END", end).replace("ASK", ask)


SHAPES = {
    "numbered": template("<|calls|>", "<|go|>functions.{{ f.name }}:{{ loop.index0 }}<|with|>" + JSON, "<|done|>"),
    "invoke": template(
        "<my:calls>\n",
        '<invoke name="{{ f.name }}">\n' + EACH + '<arg name="{{ key }}">' + BARE + "</arg>\n{% endfor %}</invoke>\n",
        "</my:calls>",
    ),
    "name as key": template("<calls>[", '{"{{ f.name }}": ' + JSON + "}" + COMMA, "]</calls>"),
    "own keys": template(
        "<act>[", '{"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "input": ' + JSON + "}" + COMMA, "]</act>"
    ),
    "pythonic": template(
        "[", "{{ f.name }}(" + EACH + "{{ key }}={{ value | tojson }}" + COMMA + "{% endfor %})" + COMMA, "]"
    ),
    "with ids": template(call="[CALL]{{ f.name }}[NUMBER]{{ c.id }}[WITH]" + JSON),
}
# It quotes every value and escapes none.
SLOPPY = template(call="[{{ f.name }}(" + EACH + '{{ key }}="{{ value }}"' + COMMA + "{% endfor %})]" + COMMA)
ONLY_IDS = template("<|calls|>", "<|go|>{{ c.id }}<|with|>" + JSON, "<|done|>")
UNTAUGHT = template(ask="{{ 'Write <|tool_call|> and a JSON list.' if tools }}")
OSLO = ("plan_trip", {"city": "Oslo"})


def tokenizer_of(text):
    return written_calls.tokenizer_of(text, has_tokens=True)


@pytest.mark.parametrize("has_tokens", [False, pytest.param(True, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("shape", SHAPES)
def test_calls_read_back_and_are_enforced(shape, has_tokens):
    tokenizer = written_calls.tokenizer_of(SHAPES[shape], has_tokens)
    assert written_calls.writable_calls(tokenizer) == written_calls.CALLS
    written_calls.check_reading(tokenizer)
    written_calls.check_grammar(tokenizer)


def test_a_template_without_escapes_reads_back():
    written_calls.check_reading(tokenizer_of(SLOPPY))


@pytest.mark.parametrize(
    ("text", "city"),
    [
        ('[plan_trip(city="print("a")", days=2,), get.time()]', 'print("a")'),
        ('[plan_trip(city="x = [f("a", b="c")]", days=2), get.time()]', 'x = [f("a", b="c")]'),
        ("[plan_trip( city = 'it\\'s\\n', days=2 ), get.time()]", "it's\n"),
        ('[plan_trip(days=2, city="a\\d")], [get.time()]', "a\\d"),
    ],
)
def test_python_as_a_model_writes_it(text, city):
    content, _, calls = both_ways(AnswerFormat(tokenizer_of(SLOPPY)).plan(tools()), text, is_complete=True)
    assert (content, loaded(calls)) == ("", [("plan_trip", {"city": city, "days": 2}), ("get.time", {})])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('stops=("a", "b")', {"stops": ["a", "b"]}),
        ("stops=((1, 2), (3,))", {"stops": [[1, 2], [3]]}),
        ("city=max(1, key=2)", {"city": "max(1, key=2)"}),
        ("city=(1, 2)", {"city": "(1, 2)"}),
    ],
)
def test_parentheses_in_a_value_do_not_end_the_call(value, expected):
    plan = AnswerFormat(tokenizer_of(SHAPES["pythonic"])).plan(tools())
    content, _, calls = both_ways(plan, f"[plan_trip({value}, days=2)]", is_complete=True)
    assert (content, loaded(calls)) == ("", [("plan_trip", expected | {"days": 2})])


def test_text_after_a_call_without_escapes_stays_out_of_its_last_string():
    plan = AnswerFormat(tokenizer_of(SLOPPY)).plan(tools())
    text = 'Then I will print("it").'
    content, _, calls = both_ways(plan, f'[plan_trip(city="Oslo")]\n{text}', is_complete=True)
    assert (content, loaded(calls)) == (text, [OSLO])


def test_the_name_of_a_parameter_does_not_start_with_a_space():
    """Otherwise the regex tries each of the cubically many ways to divide a run of spaces."""
    assert not regex.match(layout.pattern("<parameter=$key>"), "<parameter=   >")
    assert regex.match(layout.pattern("<parameter=$key>"), "<parameter= a b >")["key"] == "a b"


def test_what_is_no_python_call_stays_text():
    plan = AnswerFormat(tokenizer_of(SLOPPY)).plan(tools())
    for text in ("[1, 2]", '[plan_trip("Oslo")]', "[other(a=1)]", "Say [get.time()]"):
        assert both_ways(plan, text, is_complete=True) == (text, "", [])
    assert both_ways(plan, '[plan_trip(city="Os')[2] == [("plan_trip", '{"city": "Os')]


def test_an_id_that_stands_for_the_name_goes_back_into_the_chat():
    tokenizer = tokenizer_of(ONLY_IDS)
    text = '<|calls|><|go|>functions.plan_trip:7<|with|>{"city": "Oslo"}<|done|>'
    (call,) = AnswerFormat(tokenizer).plan(tools()).parser([]).feed(text, True).tool_calls
    assert (call.id, call.name) == ("functions.plan_trip:7", "plan_trip")
    function = {"name": call.name, "arguments": json.loads(call.arguments)}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]},
        {"role": "tool", "tool_call_id": call.id, "content": "Done"},
    ]
    chat = Chat([normalize_message(message, 0, []) for message in messages])
    assert text in ChatTemplate(tokenizer, ONLY_IDS).render(chat)[0]


def test_a_model_whose_template_writes_no_calls_may_spell_them_in_several_ways():
    tokenizer = tokenizer_of(UNTAUGHT)
    plan = AnswerFormat(tokenizer).plan(tools(strict=True))
    good, bad = (json.dumps({"name": "plan_trip", "arguments": {"city": city}}) for city in ("Oslo", 1))
    for form in ("<|tool_call|>[{}]", "<tool_call>[{}]", "So <tool_call>[{}]", "\n<tool_call>[{}]"):
        assert loaded(both_ways(plan, form.format(good))[2]) == [OSLO]
        assert [allows(tokenizer, plan, form.format(call), []) for call in (good, bad)] == [True, False]
    assert not allows(tokenizer, plan, f"<<tool_call>[{bad}]", [])
    for text in ("", "<table>", f"Like {bad}"):
        assert allows(tokenizer, plan, text, [])
        assert both_ways(plan, text) == (text, "", [])


@pytest.mark.parametrize("name", ["granite", "hermes", "llama3_json", "lfm2"])
def test_earlier_calls_are_shown_in_the_format_that_is_parsed(name):
    answer_format = AnswerFormat(tokenizer_of(UNTAUGHT), tool_parser=name)
    calls = [("plan_trip", {"city": 'a"<|im_end|>'}), ("get.time", {})]
    written = [{"function": {"name": called, "arguments": json.dumps(arguments)}} for called, arguments in calls]
    message = answer_format.call_writer.rewritten({"role": "assistant", "content": None, "tool_calls": written})
    assert message.keys() == {"role", "content"}
    assert "<|im_end|>" not in message["content"]
    assert "<|tool_call|>" not in message["content"]  # The model may never have learnt that token.
    assert loaded(read(answer_format.plan(tools()), [message["content"]])[2]) == calls
    assert AnswerFormat(tokenizer_of(SLOPPY), tool_parser=name).call_writer is None


def test_a_tokenizers_marker_points_to_a_format():
    tokenizer = written_calls.tokenizer_of(real_templates.template("lfm2"))
    tokenizer.add_tokens(["<|tool_call_start|>", "<|tool_call_end|>"])
    text = '<|tool_call_start|>[plan_trip(city="Oslo")]<|tool_call_end|>'
    assert loaded(both_ways(AnswerFormat(tokenizer).plan(tools()), text)[2]) == [OSLO]


def test_a_format_that_does_not_read_back_is_not_taken(caplog):
    drops_lists = SHAPES["invoke"].replace(BARE, "{{ value if value is string or value is number else value[0] }}")
    with caplog.at_level(logging.INFO, "autodeploy"):
        for text in (drops_lists, SHAPES["invoke"]):
            AnswerFormat(tokenizer_of(text))
    assert [message[:40] for message in caplog.messages] == [
        "Tool calls: no format was found, so they",
        "Tool calls: '<my:calls>\\n<invoke name=\"$",
    ]


def test_a_name_is_obeyed_or_refused():
    tokenizer = tokenizer_of(real_templates.template("glm4moe"))
    prompt, text = exchange(tokenizer, OSLO)
    for name, calls in [("glm45", [OSLO]), ("GLM47", [OSLO]), ("hermes", [])]:
        plan = AnswerFormat(tokenizer, tool_parser=name, reasoning_parser="glm45").plan(tools())
        assert loaded(read(plan, [text], prompt)[2]) == calls
    for option in {"tool_parser": "kimi_k2"}, {"reasoning_parser": "openai_gptoss"}:
        with pytest.raises(OptionError, match="takes its format from the chat template, but this one writes '<t"):
            AnswerFormat(tokenizer, **option)


@pytest.mark.parametrize(
    ("model", "name", "text"),
    [
        ("glm4moe", "qwen3_coder", "<tool_call><function=plan_trip><parameter=city>Oslo</parameter></function>"),
        ("llama3_1", "xlam", '[{"name": "plan_trip", "arguments": {"city": "Oslo"}}]'),
    ],
)
def test_a_named_format_wins_over_another_with_the_same_opening(model, name, text):
    plan = AnswerFormat(tokenizer_of(real_templates.template(model)), tool_parser=name).plan(tools())
    assert loaded(both_ways(plan, text, is_complete=True)[2]) == [OSLO]


def all_templates():
    real = ["gemma4_v5", "gptoss", "muse_spark", "inkling", "lfm2_2_5", "glm5", "deepseekv4_1_flash", "minicpm5"]
    return {**SHAPES, "sloppy": SLOPPY, **{name: real_templates.template(name) for name in real}}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("sloppy", "gptoss") else pytest.mark.heavy) for name in all_templates()],
)
def test_any_chunking_of_a_damaged_call_gives_the_same_answer(name):
    tokenizer = tokenizer_of(all_templates()[name])
    plan = AnswerFormat(tokenizer).plan(tools())
    prompt, sample = exchange(tokenizer, *written_calls.writable_calls(tokenizer))
    generator = random.Random(0)
    num_calls = 0
    for _ in range(100):
        text = sample
        for _ in range(generator.randrange(1, 4)):
            at, start, end = (generator.randrange(len(text) + 1) for _ in range(3))
            noise = generator.choice([*"\"'\\,()[]{}<= \n", sample[start:end]])
            text = text[:at] + noise + text[generator.choice([at, at, end]) :]
        num_calls += bool(both_ways(plan, text, prompt, is_complete=generator.random() < 0.5)[2])
    assert num_calls > 20


@pytest.mark.heavy
@pytest.mark.parametrize("name", all_templates())
def test_the_text_that_is_looked_at_grows_with_a_damaged_answer(name, monkeypatch):
    tokenizer = tokenizer_of(all_templates()[name])
    plan = AnswerFormat(tokenizer).plan(tools())
    prompt, call = exchange(tokenizer, OSLO)
    sizes = []
    slice_ = Reader.slice
    monkeypatch.setattr(Reader, "slice", lambda *arguments: sizes.append(len(text := slice_(*arguments))) or text)
    for cut in range(1, len(call), 7):
        totals = []
        for repeats in (40, 160):
            sizes.clear()
            read(plan, [f"{call[:cut]} x {call[cut + 9 :]}<|eom|>" * repeats], prompt)
            totals.append(sum(sizes))
        assert totals[1] < 8 * totals[0], cut


def random_answer(tokenizer, grammar, generator):
    """A text that a grammar allows, chosen token by token. It favours signs, and may be None if it does not end."""
    matcher = GrammarMatcher(grammar).ll_matcher
    signs = set(tokenizer.encode("\"'\\,=()[]{}</> \n", add_special_tokens=False))
    tokens = []
    while len(tokens) < 600:
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()[: len(tokenizer)]) if bias]
        if matcher.is_accepting() and (not allowed or generator.random() < 0.7):
            return tokenizer.decode(tokens)
        weights = [300 if token >= tokenizer.vocab_size else 30 if token in signs else 1 for token in allowed]
        tokens += generator.choices(allowed, weights)
        assert matcher.consume_token(tokens[-1])
    return None


@pytest.mark.heavy
@pytest.mark.parametrize("name", all_templates())
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(name):
    place = {"properties": {"x": {"enum": ["a", 1]}, "y": {"type": "array", "items": {"type": "boolean"}}}}
    properties = {"unit": {"enum": ["C", None]}, "hot": {"type": "boolean"}, "at": place | {"type": "object"}}
    properties["at"]["additionalProperties"] = False
    if name not in ("invoke", "muse_spark", "glm5", "deepseekv4_1_flash", "minicpm5"):  # Chance spells no closing tag.
        properties["text"] = {"type": "string"}
    schema = {"properties": properties, "additionalProperties": False}
    tokenizer = tokenizer_of(all_templates()[name])
    plan = AnswerFormat(tokenizer).plan([{"function": {"name": "f", "strict": True, "parameters": schema}}], "required")
    grammar = GrammarCompiler(tokenizer, 0, False).compile(plan.guided_decoding, [])
    generator = random.Random(0)
    texts = list(filter(None, (random_answer(tokenizer, grammar, generator) for _ in range(40))))
    assert len(texts) > 10
    for text in texts:
        content, _, calls = read(plan, [text], is_complete=True)
        assert (content, bool(calls)) == ("", True), text
        assert all(jsonschema_rs.is_valid(schema, arguments) for _, arguments in loaded(calls)), text

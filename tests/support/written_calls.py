"""Checks that what a chat template writes for tool calls reads back as those calls, and that the grammar allows it."""

import copy
import itertools
import json
import random
import re
from functools import cache

from tokenizers import AddedToken

from autodeploy.engine.structured_output.grammar import GrammarCompiler, GrammarMatcher
from autodeploy.inputs.chat_template import ChatTemplate
from autodeploy.serve.parsing import AnswerFormat
from tests.support import tiny
from tests.support.chat_tokenizers import both_ways, loaded, read

QUESTION = [{"role": "user", "content": "Hi"}]
# The tokens at which real models stop, and which are therefore not in the text of an answer.
END = re.compile(
    r"(<\|(im_end|eot|eot_id|eom_id|eos|endoftext|end_of_text|call|return|tool_response|message_sep)\|?>|</s>|<turn\|>"
    r"|</assistant>|<｜end▁of▁sentence｜>|<\|content_model_end_sampling\|>|<\|END_OF_TURN_TOKEN\|>|\[e~\[|<seed:eos>"
    r"|<end_of_(turn|sentence)>|<sep>|<\|(observation|user)\|>)(?s:.*)"
)
EMPTY_MESSAGE = "<|content_text|><|end_message|><|message_model|>"  # One template writes it for the content "".
TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
        "hot": {"type": "boolean", "description": "Whether."},
        "stops": {"type": "array", "items": {"type": "string"}, "description": "On the way."},
        "who": {"type": "object", "properties": {"age": {"type": "number"}, "name": {"type": "string"}}},
    },
    "required": ["city"],
}
CALLS = [
    ("plan_trip", {"city": "Oslo", "days": 2, "hot": True, "stops": ["a", "b c"], "who": {"age": 1.5, "name": "Al"}}),
    ("get.time", {}),
]
CITIES = ["90210", "", 'it\'s "Zü", {a} [b] (c) <d>', " two\n lines \n", "C:\\dir"]
base_tokenizer = cache(tiny.tokenizer)


def tools(**options):
    functions = [("plan_trip", TRIP), ("get.time", {"type": "object", "properties": {}})]
    return [
        {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema, **options}}
        for name, schema in functions
    ]


def tokenizer_of(template, has_tokens=False):
    """A tokenizer with a template and, if asked, with the template's markers as tokens."""
    tokenizer = copy.deepcopy(base_tokenizer())
    tokenizer.chat_template = template
    if has_tokens:
        tags = set(re.findall(r'<[|｜][\w▁"]+[|｜]?>|<\w+\|>|</?(?:tool_call|think)>|\[/?[A-Z_]{4,}\]', template))
        tokenizer.add_tokens([AddedToken(tag, special=tag[1] in "|[", normalized=False) for tag in sorted(tags)])
    return tokenizer


def exchange(tokenizer, *calls, offered=None, **fields):
    """The prompt's tokens, and the text that the model would write after them, without its end token."""
    as_text = ChatTemplate(tokenizer, tokenizer.chat_template).takes_arguments_as_text
    answer = {"role": "assistant", "content": "", **fields}
    for number, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
        answer.setdefault("tool_calls", []).append(
            {"id": f"abcdef12{number}", "type": "function", "function": function}
        )
    prompt = tokenizer.apply_chat_template(QUESTION, tools=offered, tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([*QUESTION, answer], tools=offered, tokenize=False)
    prompt, whole = (text[text.rindex("Hi") :] for text in (prompt, whole))
    # A template's history may differ from its prompt in whitespace, and in the markers of an empty reasoning.
    words = re.findall(r"</?think>|[^<\s]+|<", prompt)
    continued = re.match(r"\s*".join(f"(?:{word})?" if word == "<think>" else re.escape(word) for word in words), whole)
    if continued and words[-1] != "<think>":
        text = whole[continued.end() :].removeprefix(prompt[len(prompt.rstrip()) :])
    else:
        differences = (at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b)
        shared = re.sub(r"<[^<>]*\Z", "", prompt[: next(differences, None)])
        text = whole[len(shared) :]
        if not text.startswith("</think>"):  # Else the prompt opens a reasoning that the history leaves out.
            prompt = shared
    text = END.sub("", text)
    return tokenizer.encode(prompt, add_special_tokens=False), text


def at_any_split(plan, text, prompt):
    """What a text is read as, which must be the same whole, by characters, and in random pieces."""
    whole = both_ways(plan, text, prompt, is_complete=True)
    cuts = [0, *sorted(random.Random(0).choices(range(len(text)), k=len(text) // 5)), len(text)]
    assert read(plan, [text[a:b] for a, b in itertools.pairwise(cuts)], prompt, is_complete=True) == whole
    return whole


def allows(tokenizer, plan, text, prompt):
    """Whether a plan's grammar takes a text as a whole answer."""
    if not hasattr(tokenizer, "grammar_compiler"):
        tokenizer.grammar_compiler = GrammarCompiler(tokenizer, 0, False)
    matcher = GrammarMatcher(tokenizer.grammar_compiler.compile(plan.guided_decoding, prompt)).ll_matcher
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def writable_calls(tokenizer):
    """Those of `CALLS` that a template shows in one turn."""
    for calls in (CALLS, CALLS[:1]):
        try:
            text = exchange(tokenizer, *calls, offered=tools())[1]
        except Exception:  # The template refuses.
            continue
        if all(name in text for name, _ in calls):
            return calls
    return []


def check_reading(tokenizer):
    plan = AnswerFormat(tokenizer).plan(tools())
    calls = writable_calls(tokenizer)
    for turn in [calls, *([("plan_trip", {"city": city, "days": 1})] for city in CITIES)]:
        prompt, text = exchange(tokenizer, *turn, offered=tools())
        content, reasoning, found = at_any_split(plan, text, prompt)
        assert (content.strip(), reasoning, loaded(found)) == ("", "", turn), text


def check_grammar(tokenizer):
    answer_format = AnswerFormat(tokenizer)
    good = [("plan_trip", {"city": "Oslo", "days": 2, "hot": True, "stops": []})] * len(writable_calls(tokenizer))
    bad = [("plan_trip", {"days": 2}), ("plan_trip", {"city": "a", "days": "x"}), ("other", {"city": "a"})]
    for plan in answer_format.plan(tools(), "required"), answer_format.plan(tools(strict=True)):
        for turn, expected in [(good, True), *(([call], False) for call in bad)]:
            prompt, text = exchange(tokenizer, *turn, offered=tools())
            assert allows(tokenizer, plan, text.removeprefix(EMPTY_MESSAGE).strip("\n"), prompt) == expected, text
    prompt, text = exchange(tokenizer, content="It is a < b.", offered=tools())
    assert allows(tokenizer, plan, text, prompt), text
    assert at_any_split(plan, text, prompt)[0].strip() == "It is a < b."

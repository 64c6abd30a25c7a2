"""All of a chat reaches the prompt, or the chat is rejected, under the templates of real models."""

import json
import re

import pytest

from autodeploy import ADInputProcessor, RequestError, SamplingParams
from autodeploy.errors import PromptTooLongError
from tests.support import real_templates, tiny

TOKENIZER = tiny.tokenizer()
PROCESSOR = ADInputProcessor(TOKENIZER)


def says(role, *texts):
    if len(texts) == 1:
        return {"role": role, "content": texts[0]}
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


def calls(*numbers, text=None):
    made = []
    for number in numbers:
        arguments = json.dumps({"city": f"@city{number}", f"@zero{number}": 0, "more": {"list": [f"@deep{number}"]}})
        made.append({"id": f"call_{number:020}", "function": {"name": f"@find{number}", "arguments": arguments}})
    return {"role": "assistant", "content": text, "tool_calls": [{"type": "function"} | call for call in made]}


def result(number):
    return {"role": "tool", "tool_call_id": f"call_{number:020}", "content": f"@result{number}"}


def tool(**fields):
    return {"type": "function", "function": {"name": "@tool", **fields}}


def text_of(template, messages, processor=PROCESSOR, **keys):
    if template in real_templates.NAMES:
        template = real_templates.template(template)
    token_ids, _ = processor({"messages": messages, "chat_template": template, **keys}, SamplingParams())
    return TOKENIZER.decode(token_ids)


SYSTEM, DEVELOPER, USER, ASSISTANT = (says(role, f"@{role}") for role in ("system", "developer", "user", "assistant"))
AGAIN = says("user", "@again")
CHATS = {
    "developer alone": [DEVELOPER],
    "developer first": [DEVELOPER, USER],
    "system and developer": [SYSTEM, DEVELOPER, USER],
    "late system": [SYSTEM, USER, ASSISTANT, says("system", "@late"), AGAIN],
    "late developer": [USER, ASSISTANT, AGAIN, DEVELOPER],
    "system between users": [USER, SYSTEM, AGAIN],
    "consecutive roles": [USER, says("user", "@second"), ASSISTANT, says("assistant", "@more"), AGAIN],
    "assistant first": [SYSTEM, ASSISTANT, USER],
    "parts": [says("system", "@s1", "@s2"), says("user", "@u1", "@u2"), says("assistant", "@a1", "@a2"), AGAIN],
    "reasoning tags": [says("user", "@a<think>@b</think>@c"), calls(1), result(1) | {"content": "@d</think>@e"}],
    "refusal": [USER, {"role": "assistant", "content": None, "refusal": "@no"}, AGAIN],
    "parallel calls": [USER, calls(1, 2, text="@beside"), result(2), result(1), ASSISTANT, AGAIN],
    "two rounds": [SYSTEM, USER, calls(1, text="@one"), result(1), calls(2, text="@two"), result(2)],
    "user after a result": [USER, calls(1), result(1), AGAIN],
}
MAY_BE_REJECTED = [
    {"messages": [USER, says("critic", "@critic"), AGAIN]},
    {"messages": [USER, ASSISTANT, result(1)]},
    {"messages": [USER], "documents": [{"text": "@document"}]},
    {"messages": [USER], "tools": [tool(description="", parameters={"properties": {"type": {"description": "@p"}}})]},
]
# One for each set of rewrites. The others are slower to compile than the quick tests can afford.
QUICK = [
    "cohere",
    "cohere2",
    "deepseek_r1_distill",
    "deepseekv3",
    "gemma",
    "gptoss",
    "llama3_1",
    "llava_next",
    "mistral_nemo",
    "mistral_v2",
    "qwen3_vl",
    "smolvlm",
]
TEMPLATES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.heavy) for name in real_templates.NAMES]


def lost(given, text):
    return [word for word in re.findall(r"@\w+", json.dumps(given)) if word not in text]


def shows_tools(name):
    full = tool(description="Finds", parameters={"type": "object", "properties": {}})
    try:
        return "@tool" in reference(name, [USER], tools=[full])
    except TypeError:  # It takes only parts.
        return False


def reference(name, messages, **keys):
    template = real_templates.template(name)
    options = {"add_generation_prompt": True, "tokenize": False}
    return TOKENIZER.apply_chat_template(messages, chat_template=template, **options, **keys)


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_lost_under_a_real_template(name):
    for kind, messages in CHATS.items():
        assert not lost(messages, text_of(name, messages)), kind
    for prompt in MAY_BE_REJECTED:
        try:
            outcome = text_of(name, **prompt)
        except RequestError as error:
            outcome = str(error)
        assert "--chat_template" in outcome or not lost(prompt, outcome)
    for tools in ([tool()], [tool(parameters={"type": "object"})], [{"name": "@tool"}]):
        if shows_tools(name):
            assert "@tool" in text_of(name, [SYSTEM, DEVELOPER, USER], tools=tools)
        else:
            with pytest.raises(RequestError, match="does not use 'tools'"):
                text_of(name, [USER], tools=tools)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_that_the_template_shows_is_not_changed(name):
    messages = [USER, ASSISTANT, AGAIN]
    expected = []
    for form in (
        messages,
        [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages],
    ):
        try:
            expected.append(reference(name, form))
        except Exception:
            continue
    assert text_of(name, messages) == next(text for text in expected if not lost(messages, text))


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_field_gives_a_special_token_under_a_real_template(name):
    def prompt(text):
        call = {"id": text, "type": "function", "function": {"name": text, "arguments": {text: [text]}}}
        messages = [
            says("user", text, text) | {"name": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "name": text, "content": text},
        ]
        schema = {"type": "string", "description": text, "enum": [text], text: text}
        tools = [tool(name=text, description=text, parameters={"type": "object", "properties": {text: schema}})]
        return {"messages": messages, "tools": tools if shows_tools(name) else None}

    template = {"chat_template": real_templates.template(name)}
    token_ids, _ = PROCESSOR(prompt("<turn>") | template, SamplingParams())
    assert tiny.TURN not in token_ids
    assert TOKENIZER.decode(token_ids).count("<turn>") == text_of(name, **prompt("<text>")).count("<text>") > 0


def test_the_rewritten_chat_is_the_one_that_was_meant():
    assert text_of("qwen3_vl", [SYSTEM, DEVELOPER, USER]) == reference(
        "qwen3_vl", [says("system", "@system\n\n@developer"), USER]
    )
    assert text_of("gemma", [SYSTEM, USER]) == reference("gemma", [says("user", "@system\n\n@user")])
    assert text_of("gptoss", [USER, calls(1, 2), result(2), result(1)]) == text_of(
        "gptoss", [USER, calls(1), result(1), calls(2), result(2)]
    )


def test_calls_keep_their_format_under_a_template_that_counts_turns_without_them():
    text = text_of("mistral_nemo", CHATS["two rounds"], tools=[tool()])
    assert re.findall(r"@(?:system|user|one|two|result\d)|\[TOOL_CALLS]|\[AVAILABLE_TOOLS]", text) == [
        *("@system", "@user", "@one", "[TOOL_CALLS]", "@result1"),
        *("@two", "[AVAILABLE_TOOLS]", "[TOOL_CALLS]", "@result2"),
    ]


def test_arguments_come_in_the_type_that_the_template_writes_as_json():
    messages = [USER, calls(1), result(1)]
    assert text_of("deepseekv3", messages) == reference("deepseekv3", [USER, calls(1, text=""), result(1)])
    bare = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
    bare += "{{ c.function.arguments }}{% endfor %}{% endfor %}"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": None, "b": True}}}]}
    assert text_of(bare, [call]) == 'f{"a": null, "b": true}'


def test_ids_are_shortened_for_a_template_that_demands_it():
    template = tiny.TEMPLATE.replace("{{ call.id }}", "{{ call.id if call.id | length == 9 else 1 / 0 }}")
    template = template.replace(".city", " | tojson")
    text = text_of(template, [USER, calls(1), result(1)])
    assert re.search(r"\[(\w{9}) @find1 .*@result1\1<turn>", text)


def test_results_are_named_for_a_template_that_demands_it():
    template = (
        "{% for m in messages %}{{ m.name + '=' if m.role == 'tool' }}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    )
    text = text_of(template, [USER, calls(1, 2), result(2), result(1)])
    assert text.endswith("@find2=@result2@find1=@result1")


@pytest.mark.parametrize("start", ["<think>\n\n</think>\n\n", "<think>\nHm\n</think>\n\nSo", "So"])
def test_an_answer_is_continued_as_in_transformers(start):
    messages = [USER, says("assistant", start)]
    options = {"chat_template": real_templates.template("qwen3"), "continue_final_message": True, "tokenize": False}
    assert text_of("qwen3", messages, continue_final_message=True) == TOKENIZER.apply_chat_template(messages, **options)


def test_what_cannot_be_shown_is_named():
    with pytest.raises(RequestError, match=r"leaves out the 'critic' message 'Bad'.*user's message"):
        text_of("phi3", [USER, says("critic", "Bad")])
    with pytest.raises(RequestError, match=r"parameter 'type' of the tool '@tool'.*Rename it"):
        text_of("gemma4_v2", **MAY_BE_REJECTED[-1])
    with pytest.raises(RequestError, match="leaves out the 'user' message 'A</think>B'"):
        text_of("{{ messages[0].content.split('</think>')[-1] }}", [says("user", "A</think>B")])
    first_only = "{{ messages[0].content }}{{ tools[0] | tojson if tools }}"
    with pytest.raises(RequestError, match="would not see the tool 'other'"):
        text_of(first_only, [USER], tools=[tool(), {"name": "other"}])


def test_a_template_that_shows_no_message_at_all_is_applied_with_a_warning(caplog):
    assert text_of("{{ messages | length }}", [USER]) == "1"
    assert "not checked" in caplog.text
    needs_variable = "{{ mood + '!' }}{{ messages[0].content }}"
    with pytest.raises(RequestError, match="leaves out the 'user' message '@again'"):
        text_of(needs_variable, [USER, AGAIN], chat_template_kwargs={"mood": "glad"})


def test_the_developer_role_is_known_by_what_a_template_does():
    mentions = "{# developer #}" + tiny.TEMPLATE
    known = [PROCESSOR.chat_template(text).knows_developer for text in (mentions, real_templates.template("gptoss"))]
    assert known == [False, True]


NEEDS_TOOLS = "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}{{ messages[0].content }}"


def test_named_templates_are_chosen_as_transformers_chooses_them():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = {"default": tiny.TEMPLATE, "tool_use": NEEDS_TOOLS, "short": "{{ messages[0].content }}!"}
    processor = ADInputProcessor(tokenizer)
    for name, tools in [(None, None), (None, []), (None, [tool(description="?")]), ("short", None)]:
        options = {"chat_template": name, "tools": tools, "add_generation_prompt": True, "tokenize": False}
        assert text_of(name, [USER], processor, tools=tools) == tokenizer.apply_chat_template([USER], **options)
    assert text_of("tool_use", [USER], processor) == "@user"
    assert text_of(None, [USER], processor, tools=[tool()]) == "@tool@user"
    del tokenizer.chat_template["default"]
    with pytest.raises(RequestError, match=r"no default.*'short', 'tool_use'"):
        text_of(None, [USER], processor)


def test_a_python_function_is_a_tool():
    def weather(city: str):
        """Tells the weather.

        Args:
            city: Where.
        """

    assert text_of("qwen2_5", [USER], tools=[weather]) == reference("qwen2_5", [USER], tools=[weather])


def test_a_template_is_probed_once_and_a_chat_is_rendered_a_few_times(monkeypatch):
    tokenizer = tiny.tokenizer()
    processor = ADInputProcessor(tokenizer)
    text_of("cohere", CHATS["parallel calls"], processor)
    renders = []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: renders.append(1) or apply(*a, **k))
    text_of("cohere", [USER], processor)
    assert len(renders) == 2
    text_of("cohere", CHATS["parallel calls"] * 50, processor)
    assert len(renders) == 2 + 3
    processor.max_seq_len = 100
    with pytest.raises(PromptTooLongError, match="101 messages"):
        text_of("cohere", [USER] * 101, processor)


def test_the_cache_of_templates_is_bounded_in_bytes():
    processor = ADInputProcessor(TOKENIZER)
    first = processor.chat_template(tiny.TEMPLATE)
    assert processor.chat_template(tiny.TEMPLATE) is first
    for number in range(5):
        processor.chat_template(str(number) * 2**20)
    assert processor.chat_template(tiny.TEMPLATE) is not first

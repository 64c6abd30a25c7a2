"""Stop strings beside reasoning, OpenAI's forms of tools and items, and the limits, on chat and on Responses."""

import json
import re

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from autodeploy import LLM
from autodeploy.serve import limits
from autodeploy.serve.custom_tools import CustomCallReader
from autodeploy.serve.parsing import Delta, ToolCallDelta
from autodeploy.serve.responses import history, store
from autodeploy.serve.responses.request import ResponseRequest
from autodeploy.serve.routes import chat
from tests.serve.test_responses import events_of, without_ids
from tests.support import real_templates, server, tiny

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}[{{ m.role }}{% if m.reasoning_content %} ({{ m.reasoning_content }}){% endif %}:"
    "{{ m.content }}{% for call in m.tool_calls %}<{{ call.function.name }} {{ call.function.arguments | tojson }}>"
    "{% endfor %}]{% endfor %}{{ '<think>' if opens }}"
)
SETTINGS = {"chat_template": TEMPLATE, "tool_parser": "hermes", "reasoning_parser": "qwen3"}
HI = [{"role": "user", "content": "Hi"}]
THOUGHT = "<think>\nQuestion: why?\n</think>\n\n"
CODE = 'print("é\\n")\n}'


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint, num_threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def served(llm):
    with server.thread(llm, **SETTINGS, allow_request_chat_template=True) as served:
        yield served


def each_saying(llm, text):
    """Like `server.saying`, for any number of answers to one request."""
    tokens = [*llm.tokenizer.encode(text, add_special_tokens=False), llm.tokenizer.eos_token_id]

    def make_processor():
        lengths = []

        def force(request_id, logits, token_ids, stream, client):
            lengths.append(len(token_ids[0]))
            tiny.script(tokens[lengths[-1] - lengths[0] :])(request_id, logits, token_ids, stream, client)

        return force

    return server.steered(llm, make_processor)


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prompt_of(served, **body):
    return served.post("/detokenize", tokens=served.post("/tokenize", **body)["tokens"])["prompt"]


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"stop": "Question:"}, "So.\n"),
        ({"stop": "\n"}, "So."),
        ({"stop": "Question:", "include_stop_str_in_output": True}, "So.\nQuestion:"),
        ({"stop": "Question:", "min_tokens": len(THOUGHT) + 15}, "So.\nQuestion: a "),
    ],
    ids=str,
)
def test_stop_strings_apply_to_the_answer(served, llm, fields, content):
    body = {"messages": HI, "n": 2, "logprobs": True, "return_token_ids": True} | fields
    with each_saying(llm, f"{THOUGHT}So.\nQuestion: a Question: b"):
        whole = served.post(CHAT, **body)
        *chunks, last = served.stream(CHAT, **body, stream_options={"include_usage": True})
    written = THOUGHT + content
    assert whole["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 2 * len(written)
    assert len(whole["choices"]) == 2
    for choice in whole["choices"]:
        assert choice["message"] == {"role": "assistant", "content": content, "reasoning_content": "Question: why?"}
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", fields["stop"])
        assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == written
        assert llm.tokenizer.decode(choice["token_ids"]) == written
        own = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]][1:]
        for key in ("content", "reasoning_content"):
            assert "".join(part["delta"].get(key, "") for part in own) == choice["message"][key]
        assert [entry for part in own for entry in part["logprobs"]["content"]] == choice["logprobs"]["content"]
        assert [token for part in own for token in part["token_ids"]] == choice["token_ids"]
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
    assert not any("prompt_token_ids" in chunk for chunk in chunks[1:])


def test_a_reply_that_is_made_in_a_thread_is_the_same(served, monkeypatch):
    body = {"messages": HI, "n": 2, "seed": 0, "max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    expected = served.post(CHAT, **body)["choices"]
    monkeypatch.setattr(chat, "_MANY_VALUES", 0)
    assert served.post(CHAT, **body)["choices"] == expected
    parts = [part for chunk in served.stream(CHAT, **body) for part in chunk["choices"] if part["logprobs"]]
    for choice in expected:
        entries = [entry for part in parts if part["index"] == choice["index"] for entry in part["logprobs"]["content"]]
        assert entries == choice["logprobs"]["content"]


def test_reasoning_that_the_prompt_has_opened_is_not_stopped_either(served, llm):
    with server.saying(llm, "Q: a</think>b Q: c"):
        opened = served.post(CHAT, messages=HI, stop="Q:", chat_template_kwargs={"opens": True})
        prefill = [*HI, {"role": "assistant", "content": "<think>Well, "}]
        continued = served.post(CHAT, messages=prefill, stop="Q:", continue_final_message=True)
        response = served.post(RESPONSES, input="Hi", stop="Q:", chat_template_kwargs={"opens": True})
    for reply in (opened, continued):
        assert reply["choices"][0]["message"] == {"role": "assistant", "content": "b ", "reasoning_content": "Q: a"}
    assert [item["content"][0]["text"] for item in response["output"]] == ["Q: a", "b "]


def test_an_option_lets_stop_strings_end_the_reasoning(llm):
    with server.thread(llm, **SETTINGS, stop_in_reasoning=True) as served, server.saying(llm, f"{THOUGHT}So."):
        message = served.post(CHAT, messages=HI, stop="why")["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"].strip()) == ("", "Question:")


def test_reasoning_that_is_not_included_is_not_streamed_and_still_counts(served, llm):
    with server.saying(llm, f"{THOUGHT}So."):
        chunks = served.stream(CHAT, messages=HI, include_reasoning=False)
        response = served.post(RESPONSES, input=HI, include_reasoning=False)
    assert {key for chunk in chunks for key in chunk["choices"][0]["delta"]} == {"role", "content"}
    assert [item["type"] for item in response["output"]] == ["message"]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len("Question: why?")


def test_allowed_tools_limit_the_calls_and_not_the_prompt(served, llm, prompts):
    names = ["first", "second"]
    closing = {llm.tokenizer.convert_tokens_to_ids("}"): 50}
    options = {"parallel_tool_calls": False, "temperature": 0, "logit_bias": closing}
    for name in names:
        allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        messages = [*HI, {"role": "assistant", "content": "<think></think>"}]
        body = {"messages": messages, "continue_final_message": True, "tools": tools, "tool_choice": choice}
        (call,) = served.post(CHAT, **body, **options)["choices"][0]["message"]["tool_calls"]
        assert call["function"]["name"] == name

        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
        tools = [{"type": "function", "name": name} for name in names]
        body = {"input": messages, "continue_final_message": True, "tools": tools, "tool_choice": choice}
        response = Response.model_validate(served.post(RESPONSES, **body, **options))
        assert [call.name for call in response.output] == [name]
        assert response.tool_choice.model_dump() == choice
    assert all(prompt.startswith("first;second;") for prompt in prompts)


def test_a_custom_tool_on_chat(served, llm):
    tools = [{"type": "custom", "custom": {"name": "run"}}, {"function": {"name": "look"}}]
    with server.saying(llm, call_of("run", input=CODE) + call_of("look", input="a")):
        (choice,) = ChatCompletion.model_validate(served.post(CHAT, messages=HI, tools=tools)).choices
        chunks = served.stream(CHAT, messages=HI, tools=tools)
    run, look = choice.message.tool_calls
    assert (run.custom.name, run.custom.input, choice.finish_reason) == ("run", CODE, "tool_calls")
    assert json.loads(look.function.arguments) == {"input": "a"}
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert "".join(call["custom"]["input"] for call in calls if call["index"] == 0) == CODE
    answer = {"role": "assistant", "tool_calls": [run.model_dump()]}
    arguments = json.dumps({"input": CODE}, ensure_ascii=False)
    assert prompt_of(served, messages=[*HI, answer], tools=tools) == f"run;look;[user:Hi][assistant:<run {arguments}>]"


def test_a_custom_tool_on_responses(served, llm, prompts):
    request = {"model": "m", "input": "Hi", "tools": [{"type": "custom", "name": "run", "description": "Runs code."}]}
    with server.saying(llm, f"Before. {call_of('run', input=CODE)} After."):
        whole = Response.model_validate(served.post(RESPONSES, **request))
        events = events_of(served, **request)
        with served.openai.responses.stream(**request) as stream:
            assert stream.get_final_response().output[1].input == CODE
        cut = served.post(RESPONSES, **request, stop="(")["output"][1]
    assert [item.type for item in whole.output] == ["message", "custom_tool_call", "message"]
    assert without_ids(events[-1].response) == without_ids(whole)
    assert "".join(e.delta for e in events if e.type == "response.custom_tool_call_input.delta") == CODE
    assert [e.input for e in events if e.type == "response.custom_tool_call_input.done"] == [CODE]
    assert (cut["status"], cut["input"]) == ("incomplete", "print")

    result = {"type": "custom_tool_call_output", "call_id": whole.output[1].call_id, "output": "done"}
    served.post(RESPONSES, input=[result], previous_response_id=whole.id, max_output_tokens=1)
    assert prompts[-1].endswith(f"<run {json.dumps({'input': CODE}, ensure_ascii=False)}>][tool:done]")


@pytest.mark.parametrize("regex", [r'[a-c]{3}"|x\d\d', r"^[a-c]{3}$"])
def test_the_input_of_a_custom_tool_follows_its_regex(served, regex):
    tool = {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": "regex", "definition": regex}}
    messages = [*HI, {"role": "assistant", "content": "<think></think>"}]
    body = {"input": messages, "continue_final_message": True, "tools": [tool], "seed": 0}
    (call,) = served.post(RESPONSES, **body, tool_choice={"type": "custom", "name": "run"})["output"]
    assert re.fullmatch(regex, call["input"])


@pytest.mark.parametrize("arguments", ['{"code": "a"}', '{"input": "a", "b": 1}', '{"input": 1}', "{oops"])
def test_custom_arguments_of_another_shape_are_not_lost(arguments):
    calls = CustomCallReader({"run"}).read(Delta(tool_calls=[ToolCallDelta(0, "id", "run", arguments)]), is_last=True)
    assert "".join(call.arguments for call in calls) == arguments


def test_no_answer_ends_as_tool_calls_with_arguments_that_are_not_json(served, llm):
    broken = call_of("look", a=float("nan")) + call_of("look")
    with server.saying(llm, broken):
        (choice,) = served.post(CHAT, messages=HI, tools=[{"function": {"name": "look"}}])["choices"]
    are_valid = all("NaN" not in call["function"]["arguments"] for call in choice["message"]["tool_calls"])
    assert choice["finish_reason"] == ("tool_calls" if are_valid else "stop")


def test_references_stand_for_stored_output_items(served, llm, prompts):
    client = served.openai.responses
    with server.saying(llm, f"<think>Hm</think>Wait.{call_of('look')}"):
        first = client.create(model="m", input=HI, tools=[{"type": "function", "name": "look"}])
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    del references[1]["type"]
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "blue"}
    with server.saying(llm, "So."):
        second = client.create(model="m", input=[*HI, *references, result])
        client.delete(first.id)
        client.create(model="m", input="And?", previous_response_id=second.id)
    turns = "[user:Hi][assistant (Hm):Wait.<look {}>][tool:blue]"
    assert prompts[1:] == [turns, f"{turns}[assistant:So.][user:And?]"]
    for gone in (first.output[0].id, second.output[0].id + "0", "a"):
        with pytest.raises(openai.NotFoundError, match=gone):
            client.create(model="m", input=[{"type": "item_reference", "id": gone}])


def test_what_references_bring_in_is_limited_and_counts_in_the_store():
    response_id = store.new_response_id()
    item = {"id": store.item_id("msg", response_id, 0), "role": "assistant", "content": "a" * 1000}
    entry = history.as_stored({"id": response_id, "output": [item]}, [])
    assert entry.size > 3000
    responses = store.ResponseStore()
    responses.put(response_id, entry)
    request = ResponseRequest.model_validate({"input": [{"id": item["id"]}] * 10})
    assert len(history.History(request, responses, max_bytes=20_000).items()) == 10
    with pytest.raises(history.ApiError, match="larger than 10,000 bytes"):
        history.History(request, responses, max_bytes=10_000)


def test_a_chain_has_as_many_items_at_most_as_one_request(served, monkeypatch):
    monkeypatch.setattr(history, "MAX_MESSAGES", 4)
    first = served.post(RESPONSES, input=HI * 3, max_output_tokens=1)
    assert "at most 4" in served.post(RESPONSES, 400, input="Hi", previous_response_id=first["id"])["message"]


def test_refusals_reach_the_prompt(served, prompts):
    as_part = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    as_key = {"role": "assistant", "content": None, "refusal": "No.", "audio": None, "function_call": None}
    served.post(CHAT, messages=[*HI, as_part], max_tokens=1)
    served.post(CHAT, messages=[*HI, as_key], max_tokens=1)
    served.post(RESPONSES, input=[*HI, as_part], max_output_tokens=1)
    assert prompts == ["[user:Hi][assistant:No.]"] * 3


@pytest.mark.parametrize("name", ["qwen3_vl", "gptoss", "gemma3"])
def test_developer_messages_reach_the_prompt(served, prompts, name):
    options = {"chat_template": real_templates.template(name), "truncate_prompt_tokens": 200}
    messages = [{"role": "system", "content": "Rule 1"}, {"role": "developer", "content": "Rule 2"}, *HI]
    served.post(CHAT, messages=messages, max_tokens=1, **options)
    served.post(RESPONSES, input=messages, instructions="Rule 0", max_output_tokens=1, **options)
    assert [re.findall(r"Rule (\d)", prompt) for prompt in prompts] == [list("12"), list("012")]


def test_a_tool_needs_only_a_name(served):
    template = (
        "{% for t in tools %}{{ t.function.name + ':' + t.function.description }}"
        "{{ t.function.parameters.properties | length }}{% endfor %}{{ messages[0].content }}"
    )
    for tool in ({"function": {"name": "look"}}, {"function": {"name": "look", "description": None, "strict": None}}):
        assert prompt_of(served, messages=HI, tools=[tool], chat_template=template) == "look:0Hi"
    served.post(RESPONSES, input="Hi", tools=[{"type": "function", "name": "a"}], chat_template=template, seed=0)


def too_many(limit):
    """The items are not valid either, so an error about their number shows that it was checked first."""
    return [0] * (limit + 1)


KEYS = {str(number): 0 for number in range(limits.MAX_FIELDS + 1)}
PARTS = too_many(limits.MAX_PARTS)
TOOLS = too_many(limits.MAX_TOOLS)
LONG_NAME = "a" * (limits.MAX_NAME_LENGTH + 1)
OVER_IN_A_CHAT = {
    "messages": too_many(limits.MAX_MESSAGES),
    "messages.0": [KEYS],
    "messages.0.role": [{"role": LONG_NAME}],
    "messages.0.content": [{"role": "user", "content": PARTS}],
    "messages.0.content.0": [{"role": "user", "content": [KEYS]}],
    "messages.0.tool_calls": [{"role": "assistant", "tool_calls": PARTS}],
    "tools": TOOLS,
    "tools.0.function.name": [{"function": {"name": LONG_NAME}}],
    "tool_choice.allowed_tools.tools": {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS}},
    "documents": too_many(limits.MAX_DOCUMENTS),
    "documents.0": [KEYS],
    "chat_template": "a" * (limits.MAX_TEMPLATE_LENGTH + 1),
    "chat_template_kwargs": KEYS,
    "reasoning_effort": LONG_NAME,
}
OVER_IN_A_RESPONSE = {
    "input": too_many(limits.MAX_MESSAGES),
    "input.0.message.content": [{"role": "user", "content": PARTS}],
    "input.0.reasoning.summary": [{"type": "reasoning", "summary": PARTS}],
    "input.0.function_call_output.output": [{"type": "function_call_output", "call_id": "a", "output": PARTS}],
    "input.0.item_reference.id": [{"id": LONG_NAME}],
    "tools": TOOLS,
    "tool_choice.allowed_tools.tools": {"type": "allowed_tools", "tools": TOOLS},
    "documents": too_many(limits.MAX_DOCUMENTS),
    "include": too_many(limits.MAX_FIELDS),
    "metadata": KEYS,
    "metadata.a": {"a": "a" * 20_000},
    "user": "a" * 20_000,
    "previous_response_id": LONG_NAME,
}


@pytest.mark.parametrize(
    ("path", "body", "cases"),
    [
        (CHAT, {"messages": HI}, OVER_IN_A_CHAT),
        ("/tokenize", {"messages": HI}, OVER_IN_A_CHAT),
        (RESPONSES, {"input": "Hi"}, OVER_IN_A_RESPONSE),
    ],
    ids=["chat", "tokenize", "responses"],
)
def test_what_is_over_a_limit_is_refused_before_its_items_are_read(served, path, body, cases):
    for param, value in cases.items():
        error = served.post(path, 400, **body | {param.partition(".")[0]: value})
        assert (error["param"], "at most" in error["message"]) == (param, True), error["message"]
    num_messages = limits.MAX_TOTAL_PARTS // limits.MAX_PARTS + 1
    messages = [{"role": "user", "content": PARTS[1:]}] * num_messages
    assert "parts in all" in served.post(path, 400, **dict.fromkeys(body, messages))["message"]

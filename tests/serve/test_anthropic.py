"""/v1/messages, through the `anthropic` package."""

import base64
import io
import json
import re
import runpy
import sys
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from autodeploy import LLM
from tests.support import server, tiny, tiny_vision
from tests.support.paths import EXAMPLES

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}={{ tool.function.description }};{% endfor %}"
    "{% for m in messages %}[{{ m.role }}{% if m.reasoning_content %} ({{ m.reasoning_content }}){% endif %}"
    "{% if m.tool_call_id %} {{ m.name }} {{ m.tool_call_id }}{% endif %}:{{ m.content }}{% for call in m.tool_calls %}"
    "<{{ call.id }} {{ call.function.name }} {{ call.function.arguments.city }}>{% endfor %}]{% endfor %}"
    "{% if enable_thinking %}think {{ thinking_budget }}{% endif %}{{ reasoning_effort }}"
)
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": "m", "max_tokens": 200, "messages": HI}
CACHED = {"cache_control": {"type": "ephemeral"}}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


WEATHER = {"name": "weather", "input_schema": Place.model_json_schema()}


def call(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def text(value):
    return {"type": "text", "text": value}


def client_of(served, **options):
    return anthropic.Anthropic(base_url=served.url, max_retries=0, **options or {"api_key": "sesame"})


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint, max_seq_len=256) as llm:
        yield llm


@pytest.fixture(scope="module")
def served(llm):
    parsers = {"tool_parser": "hermes", "reasoning_parser": "qwen3"}
    with server.thread(llm, **parsers, chat_template=TEMPLATE, max_body_bytes=20_000, api_key="sesame") as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    with client_of(served) as client:
        yield client


def blocks_of(message):
    return [block.model_dump(exclude={"id", "signature"}, exclude_none=True) for block in message.content]


def answer(client, **request):
    """The whole message. It must fit the package's own types, and the stream must add up to the same."""
    request = ASK | request
    whole = Message.model_validate(client.messages.with_raw_response.create(**request).http_response.json())
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert blocks_of(streamed) == blocks_of(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def events_of(served, headers=None, **body):
    reply = served.http.post("/v1/messages?beta=true", json=ASK | body | {"stream": True}, headers=headers)
    assert reply.status_code == 200, reply.text
    events = []
    for block in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        if name != "event: ping":
            events.append(EVENT.validate_json(data.removeprefix("data: ")))
            assert name == f"event: {events[-1].type}"
    return events


def test_a_message_is_the_answer_of_the_same_chat(served, client):
    sampling = {"temperature": 0.8, "top_k": 20, "seed": 3, "ignore_eos": True, "cache_salt": "first"}
    system = "Be brief. " * 8
    first = answer(client, system=system, max_tokens=12, extra_body=sampling)
    messages = [{"role": "system", "content": system}, *HI]
    chat = served.post("/v1/chat/completions", messages=messages, max_tokens=12, **sampling)
    assert first.content[0].text == chat["choices"][0]["message"]["content"] != ""
    num_tokens = chat["usage"]["prompt_tokens"]
    assert (first.stop_reason, first.usage.input_tokens, first.usage.output_tokens) == ("max_tokens", num_tokens, 12)
    assert client.messages.count_tokens(model="m", system=system, messages=HI).input_tokens == num_tokens

    usage = events_of(served, system=system, max_tokens=1, **sampling)[0].message.usage
    assert usage.cache_read_input_tokens == chat["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == num_tokens


def test_what_an_agent_sends_reaches_the_template(client, prompts, caplog):
    calls = [{"type": "tool_use", "id": f"c{city}", "name": "weather", "input": {"city": city}} for city in "AB"]
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    results = [
        {"type": "tool_result", "tool_use_id": "cA", "content": "Rain"},
        {"type": "tool_result", "tool_use_id": "cB", "content": [text("No")], "is_error": True, **CACHED},
    ]
    request = {
        "model": "m",
        "system": [text("x-anthropic-billing-header: cch=1a;"), text("One") | CACHED, text("Two")],
        "tools": [WEATHER | CACHED | {"description": "W", "input_examples": [{"city": "Oslo"}]}],
        "messages": [
            *HI,
            {"role": "user", "content": [document]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "?"}, text("So")]},
            {"role": "assistant", "content": calls},
            {"role": "user", "content": [*results, text("And?")]},
            {"role": "system", "content": "Hurry"},
        ],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "low"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "betas": ["interleaved-thinking-2025-05-14"],
    }
    usage = client.beta.messages.create(max_tokens=1, metadata={"user_id": "u"}, **request).usage
    assert prompts == [
        'weather=W\nExample input: {"city": "Oslo"};[system:One\nTwo][user:Hi\nT\nD]'
        "[assistant (Hm):So<cA weather A><cB weather B>][tool weather cA:Rain][tool weather cB:Error:\nNo]"
        "[user:And?][system:Hurry]think 1024low"
    ]
    assert client.beta.messages.count_tokens(**request).input_tokens == usage.input_tokens
    assert "unknown field" not in caplog.text


def test_a_later_system_message_stays_in_its_place_under_any_template(llm, prompts):
    first = "{% for m in messages if m.role == 'system' %}{{ m.content }};{% endfor %}"
    template = first + "{% for m in messages if m.role != 'system' %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
    with server.thread(llm, chat_template=template) as served:
        messages = [*HI, {"role": "system", "content": "Hurry"}]
        served.post("/v1/messages", system="Help", messages=messages, max_tokens=1)
    assert prompts == ["Help;[user:Hi][user:Hurry]"]


def test_thinking_text_and_calls_come_in_their_order(llm, served, client):
    said = "<think>Hm</think>Wait" + call('{"city": "Oslo"}') + call("{}")
    thinking = {"type": "adaptive"}
    with server.saying(llm, said):
        message = answer(client, tools=[WEATHER], thinking=thinking)
        unasked = answer(client, tools=[WEATHER])
        events = events_of(served, tools=[WEATHER], thinking=thinking)
    uses = [{"type": "tool_use", "name": "weather", "input": value} for value in ({"city": "Oslo"}, {})]
    assert blocks_of(message) == [{"type": "thinking", "thinking": "Hm"}, text("Wait"), *uses]
    assert blocks_of(unasked) == [text("Wait"), *uses]
    assert message.stop_reason == "tool_use"
    assert message.content[2].id != message.content[3].id
    frame = [(event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"]
    inside = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert frame == [("message_start", None), *inside, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize(
    ("ending", "arguments"),
    [
        ("</parameter></function></tool_call>", {"city": "Oslo", "day": 1}),
        ("!", {"INVALID_JSON": '{"city": "Oslo", "day": "1'}),
    ],
)
def test_stray_text_in_a_call_comes_after_it(llm, ending, arguments):
    said = "<tool_call><function=weather><parameter=city>Oslo</parameter>and<parameter=day>1" + ending
    tool = {"name": "weather", "input_schema": {"properties": {"city": {"type": "string"}, "day": {"type": "integer"}}}}
    with (
        server.thread(llm, tool_parser="qwen3_coder", chat_template=TEMPLATE) as served,
        client_of(served) as client,
        server.saying(llm, said),
    ):
        message = answer(client, tools=[tool], stop_sequences=["!"])
    assert blocks_of(message) == [{"type": "tool_use", "name": "weather", "input": arguments}, text("and")]


def test_omitted_thinking_returns_to_the_model_in_its_signature(llm, client, prompts):
    with server.saying(llm, "<think>Café</think>Yes"):
        first = answer(client, thinking={"type": "adaptive", "display": "omitted"})
    assert blocks_of(first) == [{"type": "thinking", "thinking": ""}, text("Yes")]
    client.messages.create(
        model="m", max_tokens=1, messages=[*HI, {"role": "assistant", "content": first.content}, *HI]
    )
    assert prompts[-1] == "[user:Hi][assistant (Café):Yes][user:Hi]"


def test_a_broken_input_is_wrapped_unless_it_streams_eagerly(llm, served, client):
    def streamed_input(**request):
        events = events_of(served, **request)
        return "".join(event.delta.partial_json for event in events if event.type == "content_block_delta")

    broken = '{"city": Oslo}'
    beta = {"anthropic-beta": "fine-grained-tool-streaming-2025-05-14"}
    with server.saying(llm, call(broken)):
        assert answer(client, tools=[WEATHER]).content[0].input == {"INVALID_JSON": broken}
        assert streamed_input(tools=[WEATHER | {"eager_input_streaming": True}]) == broken
        assert streamed_input(tools=[WEATHER], headers=beta) == broken
    with server.saying(llm, call('{"day": 1, "city": "Oslo"}')):
        cut = answer(client, tools=[WEATHER], stop_sequences=["slo"])
    assert (cut.content[0].input, cut.stop_reason) == ({"day": 1}, "stop_sequence")


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_required(llm, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    with server.thread(llm, tool_parser="hermes", chat_template=TEMPLATE) as served, client_of(served) as client:
        message = answer(client, tools=[WEATHER], tool_choice=choice, extra_body={"temperature": 0})
    (block,) = message.content
    assert Place.model_validate(block.input)
    assert message.stop_reason == "tool_use"


def test_structured_output(client):
    message = client.messages.parse(**ASK, output_format=Place, extra_body={"temperature": 0})
    assert message.parsed_output.city in ("Oslo", "Rome")


def test_a_last_message_of_the_assistant_is_continued(llm, client, prompts):
    with server.saying(llm, " is Oslo"):
        assert answer(client, messages=[*HI, {"role": "assistant", "content": "It"}]).content[0].text == " is Oslo"
        assert prompts[-1] == "[user:Hi][assistant:It"
        answer(client, messages=[*HI, {"role": "assistant", "content": ""}])
        assert prompts[-1] == "[user:Hi]"


def test_each_way_to_stop(llm, client):
    with server.saying(llm, "One. Two"):
        assert answer(client).stop_reason == "end_turn"
        stopped = answer(client, stop_sequences=["!", ". "])
        warmed = answer(client, max_tokens=0)
    assert (blocks_of(stopped), stopped.stop_reason, stopped.stop_sequence) == ([text("One")], "stop_sequence", ". ")
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    with server.saying(llm, "x" * 300):
        assert answer(client, max_tokens=4000).stop_reason == "model_context_window_exceeded"


def test_the_key_goes_in_either_header(served):
    both = {"auth_token": "sesame", "default_headers": {"x-api-key": "placeholder"}}
    for keys in ({"api_key": "sesame"}, {"auth_token": "sesame"}, both):
        with client_of(served, **keys) as client:
            assert client.messages.count_tokens(model="m", messages=HI).input_tokens > 0
    with client_of(served, api_key="other") as client, pytest.raises(anthropic.AuthenticationError) as caught:
        client.messages.create(**ASK)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"


def turn(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "'user', 'assistant', 'system'"),
        (turn(text("x" * 999)), "^prompt is too long"),
        (turn({"type": "tool_result", "tool_use_id": "c1"}), "No tool_use block with the id 'c1'"),
        (turn({"type": "tool_use", "id": "c", "name": "f", "input": {}}, role="assistant"), "a tool_result for each"),
        (turn({"type": "document", "source": {"type": "base64", "data": ""}}), "'base64' is not supported"),
        (turn({"type": "image", "source": {"type": "file", "file_id": "f"}}), "'file' is not supported"),
        (turn({"type": "redacted_thinking", "data": "x"}, role="assistant"), "encrypted"),
        (turn({"type": "thinking", "signature": "autodeploy:?"}, role="assistant"), "damaged"),
        (turn(role="assistant"), "no content"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not supported"),
        ({"tools": [WEATHER | {"defer_loading": True}]}, "defer_loading"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"output_config": {"task_budget": {"total": 1}}}, "task_budget"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"stop": ["a"]}, "Use stop_sequences"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 2, "stream": True}, "top_p"),
    ],
)
def test_a_bad_request_names_its_cause(client, fields, reason):
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**ASK, extra_body=fields)
    error = ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error"
    assert re.search(reason, error.message), error.message


def test_errors_from_outside_the_route_have_the_shape_too(served):
    replies = {
        "request_too_large": served.http.post("/v1/messages", json={"system": "x" * 20_000}),
        "not_found_error": served.http.post("/v1/messages/batches", json={}),
        "invalid_request_error": served.http.get("/v1/messages"),
    }
    for kind, reply in replies.items():
        assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", kind)


def test_a_failure_ends_the_stream(llm, client):
    seen = []
    with server.failing_in_mid_stream(llm, seen), pytest.raises(anthropic.APIStatusError, match="broken") as caught:
        seen.extend(client.messages.create(**ASK, stream=True))
    assert seen[0].type == "message_start"
    assert ErrorResponse.model_validate(caught.value.body).error.type == "api_error"


def test_images_of_the_user_and_of_a_tool_reach_the_model(tmp_path):
    tiny_vision.make_image(0).save(data := io.BytesIO(), "PNG")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data.getvalue()).decode()}
    image = {"type": "image", "source": source}
    greedy = {"max_tokens": 12, "extra_body": {"temperature": 0}}
    with LLM(tiny_vision.save(tmp_path, "llava")) as llm, server.thread(llm) as served, client_of(served) as client:
        message = answer(client, **turn(image, text("What?")), **greedy)
        expected = tiny.generate(llm, tiny_vision.chat(data.getvalue(), "What?"), max_tokens=12, ignore_eos=False)
        assert message.content[0].text == expected.outputs[0].text != ""
        count = client.messages.count_tokens(model="m", **turn(image, text("What?")))
        assert count.input_tokens == len(expected.prompt_token_ids)

        use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [text("Here"), image]}
        turns = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        message = answer(client, messages=turns, **greedy)
        messages = [
            *HI,
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": "Here"},
            {"role": "user", "content": ["From the result of look:", {"type": "image", "image": data.getvalue()}]},
        ]
        expected = tiny.generate(llm, {"messages": messages}, max_tokens=12, ignore_eos=False)
        assert message.content[0].text == expected.outputs[0].text != ""


def test_the_example_runs_its_tool(llm, prompts, monkeypatch, capsys):
    answers = iter([call(json.dumps({"city": "Oslo"})).replace("weather", "get_weather"), "It rains."])

    def next_answer():
        return tiny.script([*llm.tokenizer.encode(next(answers), add_special_tokens=False), llm.tokenizer.eos_token_id])

    with server.thread(llm, tool_parser="hermes", chat_template=TEMPLATE) as served, server.steered(llm, next_answer):
        monkeypatch.setattr(sys, "argv", ["example", served.url])
        runpy.run_path(str(EXAMPLES / "anthropic_agent.py"))
    assert capsys.readouterr().out == "get_weather({'city': 'Oslo'})\nIt rains.\n"
    assert prompts[-1].endswith(":It is 4 degrees and rainy in Oslo.]")

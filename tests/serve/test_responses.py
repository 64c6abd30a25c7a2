"""/v1/responses, through the `openai` package."""

import asyncio
import base64
import io
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from autodeploy import LLM
from autodeploy.serve.errors import ApiError
from autodeploy.serve.responses import store
from tests.support import server, tiny, tiny_vision

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}[{{ m.role }}{% if m.reasoning_content %} ({{ m.reasoning_content }}){% endif %}"
    "{% if m.tool_call_id %} {{ m.name }} {{ m.tool_call_id }}{% endif %}:{{ m.content }}{% for call in m.tool_calls %}"
    "<{{ call.id }} {{ call.function.name }} {{ call.function.arguments.city }}>{% endfor %}]{% endfor %}"
    "{{ reasoning_effort }}"
)
GREEDY = {"model": "m", "temperature": 0, "max_output_tokens": 12}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


WEATHER = {"type": "function", "name": "weather", "parameters": Place.model_json_schema()}
CALLS = "".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in ("Oslo", "Rome")
)


@pytest.fixture(scope="module")
def command(checkpoint, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with server.process(checkpoint, "--chat_template", template, "--tool_parser", "hermes", api_key="sesame") as served:
        yield served


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint) as llm:
        yield llm


@pytest.fixture(scope="module")
def served(llm):
    parsers = {"tool_parser": "hermes", "reasoning_parser": "qwen3"}
    with server.thread(llm, **parsers, chat_template=TEMPLATE, max_body_bytes=20_000) as served:
        yield served


def events_of(served, **body):
    """Each is checked against the package's own types, which the client does not do."""
    reply = served.http.post("/v1/responses", json=body | {"stream": True})
    assert reply.status_code == 200, reply.text
    events = []
    for number, block in enumerate(reply.text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        events.append(event := EVENT.validate_json(data.removeprefix("data: ")))
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
    return events


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_a_response_is_the_answer_of_the_same_chat(command):
    client = command.openai
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    sampling = {"model": "m", "temperature": 0.8, "top_p": 0.9, "extra_body": {"seed": 3, "ignore_eos": True}}
    chat = client.chat.completions.create(messages=messages, max_tokens=12, **sampling)
    request = {"input": "Hi", "instructions": "Be brief.", "max_output_tokens": 12, "metadata": {"a": "b"}} | sampling
    response = Response.model_validate(client.responses.with_raw_response.create(**request).http_response.json())
    assert response.output_text == chat.choices[0].message.content != ""
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.instructions, response.metadata, response.top_p) == ("Be brief.", {"a": "b"}, 0.9)

    async def streamed():
        async with openai.AsyncOpenAI(**command.client_options) as client:
            return [event async for event in await client.responses.create(**request, stream=True)]

    events = asyncio.run(streamed())
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    assert events[-1].type == "response.incomplete"
    assert without_ids(events[-1].response) == without_ids(response)


def test_parse_and_stream_give_a_pydantic_model(command):
    request = GREEDY | {"input": "Where?", "text_format": Place, "max_output_tokens": 200}
    place = command.openai.responses.parse(**request).output_parsed
    assert isinstance(place, Place)
    with command.openai.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == place


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "Place"}])
def test_a_call_can_be_demanded(command, choice):
    request = GREEDY | {"input": "Where?", "tool_choice": choice, "parallel_tool_calls": False}
    request |= {"tools": [openai.pydantic_function_tool(Place)], "max_output_tokens": 300}
    with command.openai.responses.stream(**request) as stream:
        response = stream.get_final_response()
    (call,) = response.output
    assert isinstance(call.parsed_arguments, Place)


def test_stored_responses_and_the_report_need_the_key(command):
    client = command.openai.responses
    response = client.create(input="Hi", **GREEDY)
    for path in (f"/v1/responses/{response.id}", "/report"):
        assert command.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert command.http.get(path).status_code == 200
    assert client.retrieve(response.id) == response
    with pytest.raises(openai.BadRequestError, match="stream"):
        client.retrieve(response.id, stream=True)
    client.delete(response.id)
    for gone in (response.id, client.create(input="Hi", store=False, **GREEDY).id):
        for use in (client.retrieve, client.delete, lambda id: client.create(input="Hi", previous_response_id=id)):
            with pytest.raises(openai.NotFoundError, match=gone):
                use(gone)


def test_reasoning_text_and_calls_are_items_in_order(served, llm):
    request = {"model": "m", "input": "Hi", "tools": [WEATHER]}
    with server.saying(llm, f"<think>Hm é</think>Wait.{CALLS}"):
        whole = served.openai.responses.create(**request)
        events = events_of(served, **request)
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (whole.output[0].content[0].text, whole.output_text, whole.status) == ("Hm é", "Wait.", "completed")
    assert [json.loads(call.arguments) for call in whole.output[2:]] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert whole.usage.output_tokens_details.reasoning_tokens == len("Hm é".encode())
    final = events[-1].response
    assert without_ids(final) == without_ids(whole)
    assert events[0].response.output == []

    def item(text, has_part=True):
        texts = [f"{text}.delta", f"{text}.done"]
        inside = ["content_part.added", *texts, "content_part.done"] if has_part else texts
        return ["output_item.added", *inside, "output_item.done"]

    names = [event.type.removeprefix("response.") for event in events]
    expected = item("reasoning_text") + item("output_text") + 2 * item("function_call_arguments", False)
    runs = [name for at, name in enumerate(names) if name != names[at - 1] or not name.endswith("delta")]
    assert runs == ["created", "in_progress", *expected, "completed"]
    for index, done in enumerate(final.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        text = done.arguments if done.type == "function_call" else done.content[0].text
        assert "".join(getattr(event, "delta", "") for event in own) == text
        assert {event.item_id for event in own[1:-1]} == {own[0].item.id} == {done.id}
        assert own[-1].item == done


def test_text_on_both_sides_of_calls_keeps_its_place(served, llm):
    request = {"model": "m", "input": "Hi", "tools": [WEATHER]}
    with server.saying(llm, f"Before. {CALLS} After."):
        whole = served.openai.responses.create(**request)
        events = events_of(served, **request)
    texts = [item.content[0].text if item.type == "message" else item.name for item in whole.output]
    assert texts == ["Before.", "weather", "weather", "After."]
    assert without_ids(events[-1].response) == without_ids(whole)


@pytest.mark.parametrize("cut", [{"max_output_tokens": CALLS.index("Oslo")}, {"stop": "Oslo"}], ids=str)
def test_a_conversation_goes_on_after_a_call_that_was_cut_short(served, llm, cut):
    with server.saying(llm, CALLS):
        first = served.post("/v1/responses", input="Hi", tools=[WEATHER], **cut)
    assert [(call["status"], call["arguments"]) for call in first["output"]] == [("incomplete", '{"city": "')]
    served.post("/v1/responses", input="Go on.", previous_response_id=first["id"], **GREEDY)


def test_a_conversation_goes_on_by_id_or_by_its_items(served, llm, prompts):
    client = served.openai.responses
    question = {"role": "user", "content": "Hi"}
    with server.saying(llm, f"<think>Hm</think>Wait.{CALLS}"):
        first = client.create(model="m", input=[question], instructions="Old", tools=[WEATHER])
    a, b = (call.call_id for call in first.output[2:])
    results = [
        {"type": "function_call_output", "call_id": a, "output": "cold"},
        {"type": "function_call_output", "call_id": b, "output": [{"type": "input_text", "text": "warm"}]},
    ]
    with server.saying(llm, "So."):
        client.create(model="m", input=[question, *first.output, *results])
        second = events_of(served, input=results, previous_response_id=first.id)[-1].response
        client.delete(first.id)
        client.create(model="m", input="And?", instructions="New", previous_response_id=second.id)
    turns = f"[user:Hi][assistant (Hm):Wait.<{a} weather Oslo><{b} weather Rome>]"
    turns += f"[tool weather {a}:cold][tool weather {b}:warm]"
    assert prompts == ["weather;[system:Old][user:Hi]", turns, turns, f"[system:New]{turns}[assistant:So.][user:And?]"]


def test_instructions_join_a_system_message_and_the_effort_reaches_the_template(served, prompts):
    items = [{"role": "developer", "content": "B"}, {"role": "user", "content": "Hi"}]
    served.openai.responses.create(input=items, instructions="A", reasoning={"effort": "low"}, **GREEDY)
    assert prompts == ["[system:A\nB][user:Hi]low"]


def test_an_empty_answer_is_a_message(served, llm):
    with server.saying(llm, ""), served.openai.responses.stream(model="m", input="Hi") as stream:
        assert [item.content[0].text for item in stream.get_final_response().output] == [""]


def test_a_failure_ends_the_stream(llm):
    seen = []
    with server.thread(llm) as served, server.failing_in_mid_stream(llm, seen):
        with pytest.raises(openai.APIError, match="broken"):
            seen.extend(served.openai.responses.create(model="m", input="Hi", stream=True))
        seen.clear()
        with served.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True}) as reply:
            seen.extend(line for line in reply.iter_lines() if line.startswith("data: "))
        failed = EVENT.validate_json(seen[-1].removeprefix("data: ")).response
        assert (failed.status, failed.error.code) == ("failed", "server_error")
        assert served.http.post("/v1/responses", json={"input": "Hi"}).status_code == 500


def user(**part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [WEATHER], "tool_choice": {"type": "file_search"}}, "file_search"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "other"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"n": 2}, "n is not"),
        ({"top_k": "many"}, "top_k"),
        ({"temperature": -1}, "temperature"),
        ({"text": {"verbosity": "none"}}, "verbosity"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "schema"),
        ({"reasoning": {"summary": "detailed"}}, "summary"),
        ({"input": None}, "input is missing"),
        ({"input": "long " * 100}, "max_seq_len"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "compaction"),
        ({"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "encrypted_content"),
        ({"input": [{"type": "function_call_output", "call_id": "lost", "output": ""}]}, "lost"),
        (user(type="input_file", file_id="f"), "input_file"),
        (user(type="input_image", file_id="f"), "file_id"),
        (user(type="input_image", image_url="image.png"), "allowed_image_folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_obeyed_is_rejected_by_name_before_a_stream_starts(served, fields, named):
    reply = served.http.post("/v1/responses", json={"input": "Hi", "stream": True} | fields)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


def test_deep_schemas_and_odd_text_are_no_server_errors(served):
    deep = json.loads('{"not":' * 400 + "{}" + "}" * 400)
    for fields, status in [
        ({"tools": [WEATHER | {"parameters": deep}]}, 400),
        ({"text": {"format": {"type": "json_schema", "schema": deep}}}, 400),
        ({"input": "\ud800"}, 400),
        ({"metadata": {"\ud800": "\ud800"}, "user": "\ud800"}, 200),
    ]:
        body = json.dumps({"input": "Hi", **GREEDY} | fields)
        reply = served.http.post("/v1/responses", content=body, headers={"Content-Type": "application/json"})
        assert reply.status_code == status, (list(fields), reply.text)


def test_defaults_and_hints_are_taken(served):
    hints = {"background": False, "top_logprobs": 0, "include": ["reasoning.encrypted_content"], "tools": None}
    hints |= {"prompt_cache_key": "a", "stream_options": {"include_obfuscation": False}, "text": {"format": None}}
    plain, hinted = (served.openai.responses.create(input="Hi", extra_body=body, **GREEDY) for body in ({}, hints))
    assert without_ids(plain) == without_ids(hinted)


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 2), ("MAX_BYTES", 15_000)])
def test_the_store_forgets_what_was_used_longest_ago(llm, monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    with server.thread(llm) as served:
        ids = []
        for _ in range(3):
            ids.append(served.openai.responses.create(input="Hi", user="x" * 5000, **GREEDY).id)
            served.openai.responses.retrieve(ids[0])
        assert [served.http.get(f"/v1/responses/{id}").status_code for id in ids] == [200, 404, 200]


def test_the_store_keeps_the_newest_response_however_large(monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 10)
    responses = store.ResponseStore()
    small = store.StoredResponse("a", "b")
    large = store.StoredResponse("a" * 20, "b")
    responses.put("first", small)
    responses.put("second", large)
    assert responses.get("second") == large
    with pytest.raises(ApiError, match="no response 'first'"):
        responses.get("first")
    responses.put("third", small)
    assert responses.get("third") == small
    with pytest.raises(ApiError, match="no response 'second'"):
        responses.get("second")


def test_a_chain_is_bounded_like_a_body(served):
    unseen = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": ""}], "encrypted_content": "x" * 12_000}
    ]
    previous = None
    for status in (200, 200, 413):
        reply = served.http.post("/v1/responses", json={"input": unseen, "previous_response_id": previous, **GREEDY})
        assert reply.status_code == status
        previous = reply.json().get("id")


@pytest.mark.heavy
def test_images_reach_the_model_and_stay_in_the_conversation(tmp_path):
    tiny_vision.make_image(0).save(data := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    content = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    with LLM(tiny_vision.save(tmp_path, "llava")) as llm, server.thread(llm) as served:
        with server.saying(llm, "Blots."):
            first = served.openai.responses.create(model="m", input=[{"role": "user", "content": content}])
        second = served.openai.responses.create(input="Sure?", previous_response_id=first.id, **GREEDY)
        chat = tiny_vision.chat(data.getvalue(), "What?")
        chat["messages"] += [{"role": "assistant", "content": "Blots."}, {"role": "user", "content": "Sure?"}]
        expected = tiny.generate(llm, chat, max_tokens=12, ignore_eos=False)
    assert second.output_text == expected.outputs[0].text != ""
    assert second.usage.input_tokens == len(expected.prompt_token_ids)

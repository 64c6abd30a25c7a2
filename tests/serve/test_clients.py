"""Real clients against `autodeploy serve`. The model is random, so only a grammar makes it say something sensible."""

import asyncio
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support import server, tiny

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}


class Weather(BaseModel):
    """The weather of a city."""

    city: Literal["Oslo", "Zürich"]
    is_sunny: bool


@pytest.fixture(scope="module")
def served(checkpoint):
    flags = ["--served_model_name", "tiny", "--tool_parser", "hermes", "--max_seq_len", 1200]
    longer = ["--set", "model_kwargs.max_position_embeddings=1200"]  # Each byte of a tool's schema is a token.
    with server.process(checkpoint, *flags, *longer, api_key="sesame") as served:
        yield served
        served.job.process.terminate()
        assert served.job.status() == 0, served.job.output


@pytest.fixture(scope="module")
def expected(reference):
    """What transformers answers to HELLO."""
    tokenizer = tiny.tokenizer()
    inputs = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    tokens = reference.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def test_openai_chat(served, expected):
    client = served.openai
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    whole = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=2, **GREEDY)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    with client.chat.completions.stream(messages=HELLO, stream_options={"include_usage": True}, **GREEDY) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert (joined.choices[0].message.content, joined.usage) == (expected, whole.usage)
    type(whole).model_validate(whole.to_dict())  # The client itself checks nothing.
    for chunk in client.chat.completions.create(messages=HELLO, stream=True, **GREEDY):
        type(chunk).model_validate(chunk.to_dict())


def test_openai_completions(served):
    whole = served.openai.completions.create(prompt="Once", logprobs=1, **GREEDY)
    type(whole).model_validate(whole.to_dict())
    chunks = served.openai.completions.create(prompt="Once", stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text


def test_openai_async_streams_side_by_side(served, expected):
    async def answer(client):
        chunks = await client.chat.completions.create(messages=HELLO, stream=True, **GREEDY)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def answers():
        async with openai.AsyncOpenAI(**served.client_options) as client:
            return await asyncio.gather(*(answer(client) for _ in range(16)))

    assert asyncio.run(answers()) == [expected] * 16


def test_openai_errors(served):
    with pytest.raises(openai.BadRequestError, match="top_p") as caught:
        served.openai.chat.completions.create(messages=HELLO, top_p=2, stream=True, **GREEDY)
    assert caught.value.type == "invalid_request_error"
    with pytest.raises(openai.AuthenticationError):
        served.openai.with_options(api_key="barley").models.list()
    with pytest.raises(openai.NotFoundError):
        served.openai.models.retrieve("another")


def test_openai_parse(served):
    reply = served.openai.chat.completions.parse(model="tiny", messages=HELLO, response_format=Weather, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Weather)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
def test_openai_tools(served, choice):
    chat = served.openai.chat.completions
    options = {"model": "tiny", "tools": [openai.pydantic_function_tool(Weather)], "seed": 0}
    options |= {"parallel_tool_calls": False}
    whole = chat.parse(messages=HELLO, tool_choice=choice, **options).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Weather)
    with chat.stream(messages=HELLO, tool_choice=choice, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.name == "Weather"
    assert json.loads(streamed.function.arguments) == json.loads(call.function.arguments)
    history = [*HELLO, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Yes."}]
    assert chat.create(messages=history, max_tokens=1, **options).usage.completion_tokens == 1


def test_langchain(served, expected):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(**GREEDY, **served.client_options, stream_usage=True)
    reply = model.invoke("Hello")
    (first, *rest) = model.stream("Hello")
    joined = sum(rest, first)
    assert reply.content == joined.content == expected
    assert reply.usage_metadata["output_tokens"] == joined.usage_metadata["output_tokens"] == 12
    model = ChatOpenAI(model="tiny", seed=0, **served.client_options)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Weather, method=method).invoke("Hello"), Weather)

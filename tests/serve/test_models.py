"""Adapters and embeddings over HTTP, with the real client."""

import openai
import pytest
import torch

from autodeploy import LLM
from tests.support import adapters, server, tiny

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def loras(checkpoint, tmp_path_factory):
    return [str(adapters.save(tmp_path_factory.mktemp("lora"), checkpoint, seed)) for seed in range(2)]


@pytest.fixture(scope="module")
def served(checkpoint, loras):
    flags = ["--lora", f"one={loras[0]}", "--allow_adapter_updates", "--served_model_name", "base"]
    with server.process(checkpoint, *flags) as served:
        yield served


def assert_answers_as(served, model, module):
    (prompt,) = tiny.prompts(40)
    reply = served.openai.completions.create(model=model, prompt=prompt, max_tokens=1, temperature=0, logprobs=1)
    expected = float(tiny.logits_of(module, prompt)[-1].log_softmax(-1).max())
    assert (reply.model, reply.choices[0].logprobs.token_logprobs) == (model, [pytest.approx(expected, abs=1e-3)])


def test_model_picks_the_adapter_on_every_route(served, checkpoint, reference, loras):
    client = served.openai
    assert [(model.id, getattr(model, "parent", None)) for model in client.models.list()] == [
        ("base", None),
        ("one", "base"),
    ]
    assert_answers_as(served, "base", reference)
    assert_answers_as(served, "one", adapters.reference(checkpoint, loras[0]))
    chats = [
        client.chat.completions.create(model=x, messages=CHAT, max_tokens=20, temperature=0) for x in ("one", "base")
    ]
    response = client.responses.create(model="one", input="Hello", max_output_tokens=20, temperature=0)
    assert (response.model, response.output_text) == ("one", chats[0].choices[0].message.content)
    assert response.output_text != chats[1].choices[0].message.content
    assert len({client.embeddings.create(model=x, input="a").data[0].embedding[0] for x in ("one", "base")}) == 2
    with pytest.raises(openai.NotFoundError, match="Did you mean 'one'"):
        client.chat.completions.create(model="onne", messages=CHAT)


def test_clients_load_and_unload_adapters(served, checkpoint, loras):
    served.post("/v1/load_lora_adapter", lora_name="two", lora_path=loras[1])
    for name, path, message in (("two", str(checkpoint), "adapter_config"), ("base", loras[0], "name of the model")):
        assert message in served.post("/v1/load_lora_adapter", 400, lora_name=name, lora_path=path)["message"]
    assert_answers_as(served, "two", adapters.reference(checkpoint, loras[1]))
    served.post("/v1/unload_lora_adapter", lora_name="two")
    served.post("/v1/unload_lora_adapter", 404, lora_name="two")
    served.post("/v1/completions", 404, model="two", prompt="a")


def test_embeddings_in_both_encodings(checkpoint):
    with LLM(checkpoint) as llm, server.thread(llm) as served:
        texts = ["one", "another"]
        for options in ({}, {"encoding_format": "float"}):  # The client asks for base64 by itself, and decodes it.
            reply = served.openai.embeddings.create(model="any", input=texts, dimensions=8, **options)
            assert torch.tensor([item.embedding for item in reply.data]).equal(llm.embed(texts, dimensions=8))
            assert reply.usage.prompt_tokens == 12
        assert served.post("/v1/embeddings", input=[5, 6])["data"][0]["embedding"] == llm.embed([5, 6]).tolist()
        for body in ({"input": []}, {"input": ["a", ""]}, {"input": "a" * 500}, {"input": "a", "dimensions": 99}):
            served.post("/v1/embeddings", 400, **body)
        served.post("/v1/load_lora_adapter", 403, lora_name="a", lora_path=str(checkpoint))
        server.wait_for(lambda: not served.server.service.num_open)


@pytest.mark.parametrize("llm", ["in turn"], indirect=True)
def test_another_name_is_logged_once_or_refused(llm, caplog):
    request = {"prompt": "a", "max_tokens": 1}
    with server.thread(llm, served_model_name="ours") as served:
        for name in ("ours", "gpt-4o", "gpt-5"):
            assert served.openai.completions.create(model=name, **request).model == "ours"
    (message,) = [message for message in caplog.messages if "--check_model_name" in message]
    assert "'gpt-4o', and 'ours' answers" in message
    with server.thread(llm, served_model_name="ours", check_model_name=True) as served:
        with pytest.raises(openai.NotFoundError, match="Did you mean 'ours'"):
            served.openai.completions.create(model="our", **request)
        served.post("/detokenize", 404, model="our", tokens=[1])
        served.post("/v1/completions", **request)
        served.post("/v1/completions", model="ours", **request)

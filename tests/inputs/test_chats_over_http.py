"""Chat completions and Responses give a template's model the same prompt that Python does."""

import pytest

from autodeploy import LLM
from tests.support import real_templates, server, tiny

pytestmark = pytest.mark.heavy

MESSAGES = [
    {"role": "system", "content": "@system"},
    {"role": "developer", "content": "@developer"},
    {"role": "user", "content": "@user<turn>"},
]


@pytest.mark.parametrize("allowed", [False, True])
def test_every_message_reaches_the_prompt_on_every_route(tmp_path, monkeypatch, allowed):
    folder = tiny.save(tmp_path, max_position_embeddings=1000)
    with LLM(folder, mode="transformers", num_threads=1, allow_special_tokens=allowed) as llm:
        results = []
        generate = llm.generate_async
        monkeypatch.setattr(llm, "generate_async", lambda *a, **k: results.append(generate(*a, **k)) or results[-1])
        for name in ("qwen3_vl", "gptoss", "cohere", "qwen3_5_think", "gemma3"):
            template = real_templates.template(name)
            results.clear()
            with server.thread(llm, chat_template=template) as served:
                served.post("/v1/chat/completions", messages=MESSAGES, max_tokens=1)
                served.post("/v1/responses", input=MESSAGES, max_output_tokens=16)
            python = tiny.generate(llm, {"messages": MESSAGES, "chat_template": template}, max_tokens=1)
            assert [result.prompt_token_ids for result in results[:2]] == [python.prompt_token_ids] * 2
            text = llm.tokenizer.decode(python.prompt_token_ids)
            assert all(message["content"] in text for message in MESSAGES)
            assert (tiny.TURN in python.prompt_token_ids) == allowed

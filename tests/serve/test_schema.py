"""No request that schemathesis derives from the OpenAPI schema gets a 5xx."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from autodeploy import LLM
from autodeploy.serve import image_fetch
from tests.support import server

# Few generated bodies are good enough to reach the engine, so each is sent again with a prompt that is.
PROMPTS = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "chat_template": None},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
}


@pytest.mark.parametrize("examples", [8, pytest.param(300, marks=pytest.mark.heavy)])
def test_no_server_error(checkpoint, examples, monkeypatch):
    async def unreachable(url, settings):
        raise OSError("A generated URL is neither looked up nor fetched.")

    monkeypatch.setattr(image_fetch, "_download", unreachable)
    with LLM(checkpoint, num_threads=1, max_seq_len=48) as llm, server.thread(llm, max_n=4) as served:
        schema = schemathesis.openapi.from_url(f"{served.url}/openapi.json")
        for operation in (found.ok() for found in schema.get_all_operations()):
            for mode in schemathesis.GenerationMode if operation.body else [schemathesis.GenerationMode.POSITIVE]:

                @hypothesis.settings(
                    max_examples=examples,
                    derandomize=True,
                    database=None,
                    deadline=None,
                    phases=[hypothesis.Phase.generate],
                    suppress_health_check=list(hypothesis.HealthCheck),
                )
                @hypothesis.given(operation.as_strategy(generation_mode=mode))
                def send(case):
                    case.call_and_validate(checks=[not_a_server_error])
                    if isinstance(case.body, dict) and case.path in PROMPTS:
                        case.body |= PROMPTS[case.path]
                        case.call_and_validate(checks=[not_a_server_error])

                send()

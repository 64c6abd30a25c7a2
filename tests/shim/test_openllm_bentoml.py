"""The runner under the real BentoML: its own server on loopback, and its own client."""

import asyncio
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from autodeploy import OptionError
from autodeploy.shim.openllm import LLM, Runner
from tests.support import jobs
from tests.support.paths import EXAMPLES

pytestmark = pytest.mark.heavy
PROMPT = "Q: Why?\nA:"


@pytest.fixture(scope="module", autouse=True)
def bentoml(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENTOML_DO_NOT_TRACK", "true")
        patch.setenv("BENTOML_HOME", str(tmp_path_factory.mktemp("bentoml")))
        yield pytest.importorskip("bentoml", reason="It needs the extra [bentoml].")


@pytest.fixture(scope="module")
def local(checkpoint, adapter):
    """As in the example. test_openllm.py compares it with transformers and PEFT."""
    with LLM.from_pretrained(checkpoint, adapter_map={adapter: "tuned"}, max_new_tokens=24) as llm:
        yield llm


@contextmanager
def serving(name, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = os.path.join(os.environ["BENTOML_HOME"], f"{name}.log")  # A pipe that nobody reads would fill up.
    command = [sys.executable, "-m", "bentoml", "serve", f"openllm_service:{name}", "--working-dir", EXAMPLES]
    command = ["sh", "-c", 'exec "$@" >"$0" 2>&1', log, *command, "--host", "127.0.0.1", "--port", port]
    with (
        jobs.running(*command, **{name: str(value) for name, value in variables.items()}) as job,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        deadline = time.monotonic() + 120
        while not is_up(http):
            assert job.process.poll() is None, log
            assert time.monotonic() < deadline, log
            time.sleep(0.2)
        yield http
        job.process.terminate()
        job.status(60)


def is_up(http):
    with suppress(httpx.TransportError):  # /readyz can hang for a minute while a dependency starts.
        return http.get("/livez").is_success


@pytest.fixture(scope="module")
def http(checkpoint, adapter):
    with serving("runner", MODEL=checkpoint, ADAPTER=adapter) as http:
        yield http


def post(http, route, **body):
    response = http.post(f"/v1/{route}", json={"prompt": PROMPT} | body)
    assert response.status_code == 200, response.text
    return response


def test_requests_at_once_get_their_own_options_and_adapters(http, local):
    cases = [(name, {"max_new_tokens": length}) for name in (None, "tuned") for length in (5, 40)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda x: post(http, "generate", adapter_name=x[0], llm_config=x[1]).json(), cases))
    assert replies == [
        {"responses": local.generate(PROMPT, adapter_name=name, **config), "configuration": config}
        for name, config in cases
    ]
    assert replies[1] != replies[3]


def test_the_other_routes(http, local):
    text = local(PROMPT)
    stream = post(http, "generate_stream")
    assert stream.headers["content-type"].startswith("text/event-stream")
    assert stream.text == post(http, "predict").json()["result"] == text
    assert post(http, "generate_one", stop=[text[3:6]]).json() == local.generate_one(PROMPT, [text[3:6]])
    assert http.post("/v1/embeddings", json=["ebb", "flow"]).json() == local.embeddings(["ebb", "flow"])
    metadata = http.post("/v1/metadata", json={}).json()
    assert (metadata["model_id"], metadata["tag"], metadata["adapters"]) == (local.model_id, str(local.tag), ["tuned"])
    assert http.get("/readyz").is_success
    assert "/v1/generate_stream" in http.get("/docs.json").json()["paths"]


@pytest.mark.parametrize("route", ["generate", "generate_stream", "predict"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"adapter_name": "other"}, "No adapter is named 'other'"),
        ({"llm_config": {"num_beams": 2}}, "num_beams"),
        ({"llm_config": {"prompt": "x"}}, "Unknown generation option 'prompt'"),
        ({"prompt": "x" * 500}, "501 tokens"),
    ],
)
def test_a_bad_request_is_a_400_that_says_why(http, route, body, message):
    response = http.post(f"/v1/{route}", json={"prompt": PROMPT} | body)
    assert response.status_code == 400
    assert message in response.text


def test_bentoml_s_client(bentoml, http, local):
    with bentoml.SyncHTTPClient(str(http.base_url)) as client:
        assert client.generate(prompt=PROMPT)["responses"] == local.generate(PROMPT)
        chunks = client.generate_iterator(prompt=PROMPT, adapter_name="tuned")
        assert "".join(chunks) == local(PROMPT, adapter_name="tuned")
        assert client.embeddings(["ebb"]) == local.embeddings(["ebb"])


def test_a_service_that_depends_on_the_runner(checkpoint, local):
    with serving("Tutor", MODEL=checkpoint) as http:
        assert http.post("/ask", json={"question": "Why?"}).text == local(PROMPT)


def test_a_stream_that_is_closed_ends_its_request(local, monkeypatch):
    results = []
    start = local.engine.generate_async

    def spy(*args, **kwargs):
        results.append(start(*args, **kwargs))
        return results[0]

    async def leave():
        stream = local.to_runner()().generate_iterator(PROMPT, {"ignore_eos": True, "max_new_tokens": 300})
        await anext(stream)
        await stream.aclose()

    monkeypatch.setattr(local.engine, "generate_async", spy)
    asyncio.run(leave())
    assert results[0].aborted()


def test_the_runner_s_attributes(bentoml, checkpoint, monkeypatch):
    runner = Runner(checkpoint, ensure_available=True, init_local=True, max_batch_size=3)
    with runner.llm as llm:
        assert isinstance(runner, bentoml.Service)
        assert llm._engine.args.max_batch_size == 3
        assert (runner.llm_type, runner.identifying_params) == (llm.llm_type, llm.identifying_params)
        assert runner.download_model().tag == runner.llm_tag == llm.tag
    monkeypatch.setitem(globals(), "served", runner)
    assert runner.import_string == f"{__name__}:served"
    with pytest.raises(AttributeError, match=r"'generate'.*bentoml\.depends"):
        runner.generate.run("x")


def test_the_options_of_to_runner(local):
    runner = local.to_runner(name="ours", workers=2, traffic={"max_concurrency": 9})
    assert (runner.name, runner.config) == ("ours", {"workers": 2, "traffic": {"timeout": 3600, "max_concurrency": 9}})
    for name, message in (("max_latency_ms", "batches by itself"), ("worker", "Did you mean 'workers'")):
        with pytest.raises(OptionError, match=message):
            local.to_runner(**{name: 1})

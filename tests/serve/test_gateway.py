"""Several models behind one port, as real processes, with the real client."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import psutil
import pytest
import yaml
from safetensors.torch import load_file, save

from tests.support import adapters, jobs, scoring_models, server, tiny
from tests.support.paths import ROOT

CHAT = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 200, "n": 100, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def other_checkpoint(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("other"), num_hidden_layers=1)


@contextmanager
def serving(folder, models, *flags, **options):
    """Serves the models of a file. After its first start, a model starts from its snapshot."""
    (folder / "models.yaml").write_text(yaml.safe_dump({"models": models}, sort_keys=False))
    cache = {"AD_CACHE_MAX_GB": "1", "AD_CACHE_DIR": str(folder / "cache")}
    with server.process(f"--models={folder / 'models.yaml'}", *flags, **options, **cache) as served:
        yield served


@pytest.fixture(scope="module")
def served(checkpoint, other_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    models = {
        "one": {"model": str(checkpoint), "max_batch_size": 2},
        "two": {"model": str(other_checkpoint), "max_n": 3},
        "brief": {"model": str(other_checkpoint), "idle_seconds": 0},
    }
    with serving(folder, models, api_key="secret") as served:
        yield served


def statuses(served):
    return {model.id: model.status for model in served.openai.models.list()}


def series(served, name):
    samples = [sample for sample in served.samples() if sample.name == name]
    return {sample.labels["model_name"]: sample.value for sample in samples}


def process_of(served, model):
    """Loads the model, and returns the process that serves it."""
    complete(served, model)
    children = psutil.Process(served.job.process.pid).children()
    number = str(list(statuses(served)).index(model))
    (found,) = [
        child for child in children if any(c.laddr.endswith(f"/{number}") for c in child.net_connections("unix"))
    ]
    return found


def complete(served, model):
    (prompt,) = tiny.prompts(20)
    reply = served.openai.completions.create(model=model, prompt=prompt, max_tokens=1, temperature=0, logprobs=1)
    assert reply.model == model
    return reply.choices[0].logprobs.token_logprobs[0]


def expected(module):
    return pytest.approx(float(tiny.logits_of(module, tiny.prompts(20)[0])[-1].log_softmax(-1).max()), abs=1e-3)


def test_what_names_no_model_or_route_is_refused_and_loads_nothing(served):
    before = series(served, "autodeploy_model_loads_total")
    with pytest.raises(openai.NotFoundError, match="Did you mean 'two'") as caught:
        served.openai.chat.completions.create(model="twoo", messages=CHAT)
    assert caught.value.code == "model_not_found"
    assert "several models" in served.post("/v1/completions", 400, prompt="a")["message"]
    assert served.post("/v1/completions", 400, model=["brief"])["param"] == "model"
    assert "no route" in served.post("/v1/nothing", 404, model="brief")["message"]
    assert served.http.get("/v1/completions?model=brief").status_code == 405
    wrong_key = {"Authorization": "Bearer wrong"}
    assert served.http.get("/report?model=brief", headers=wrong_key).status_code == 401
    for path in ("/", "/health", "/health_generate?model=brief", "/version", "/v1/models/brief"):
        assert served.http.get(path).status_code == 200
    assert "/v1/chat/completions" in served.http.get("/openapi.json").json()["paths"]
    assert series(served, "autodeploy_model_loads_total") == before


@pytest.mark.heavy
def test_model_chooses_the_weights_and_the_options(served, reference, other_checkpoint):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda model: complete(served, model), ["one", "two", "one", "two"]))
    assert found == [expected(reference), expected(tiny.reference(other_checkpoint))] * 2
    assert found[0] != pytest.approx(found[1], abs=2e-3)
    assert series(served, "autodeploy_model_loads_total")["one"] == 1
    assert series(served, "trtllm_e2e_request_latency_seconds_count").keys() == {"one", "two"}
    served.post("/v1/completions", model="one", prompt="a", max_tokens=1, n=4)
    served.post("/v1/completions", 400, model="two", prompt="a", max_tokens=1, n=4)
    assert served.http.get("/report?model=two").json()["model"] == "two"
    assert served.post("/tokenize?model=two", prompt="abc")["count"] >= 3
    assert len(served.openai.embeddings.create(model="two", input=["a" * 100] * 500).data) == 500
    request = {"model": "one", "messages": CHAT, "max_tokens": 20, "temperature": 0}
    chunks = served.openai.chat.completions.create(**request, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert streamed == served.openai.chat.completions.create(**request).choices[0].message.content


@pytest.mark.heavy
def test_an_idle_model_leaves_and_its_stored_response_stays(served):
    others = set(served.job.processes())
    first = served.openai.responses.create(model="brief", input="Hello", max_output_tokens=4)
    server.wait_for(lambda: set(served.job.processes()) == others)
    assert statuses(served)["brief"] == "unloaded"
    assert served.openai.responses.retrieve(first.id).output_text == first.output_text
    request = {"model": "one", "input": "Hello", "max_output_tokens": 4, "previous_response_id": first.id}
    assert served.openai.responses.create(**request).usage.input_tokens > 2 * first.usage.input_tokens - 8
    served.openai.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="There is no response"):
        served.openai.responses.create(**request)


def test_a_client_that_leaves_aborts_its_request(served):
    before = series(served, "trtllm_e2e_request_latency_seconds_count").get("one", 0)
    with served.openai.completions.create(model="one", **ENDLESS) as stream:
        next(stream)
    server.wait_for(lambda: series(served, "autodeploy_open_requests")["one"] == 0)
    assert series(served, "trtllm_e2e_request_latency_seconds_count")["one"] == before


@pytest.mark.heavy
def test_a_crash_fails_only_the_requests_of_that_model(served, reference):
    process, other = process_of(served, "one"), process_of(served, "two")
    stream = served.openai.completions.create(model="one", **ENDLESS)
    next(stream)
    process.send_signal(signal.SIGKILL)
    with pytest.raises(openai.APIError, match="'one' has crashed"):
        list(stream)
    server.wait_for(lambda: statuses(served)["one"] == "failed")
    assert "when memory runs out" in served.openai.models.retrieve("one").error
    assert served.http.get("/health_generate").status_code == 200
    assert process_of(served, "two") == other
    assert complete(served, "one") == expected(reference)


def test_a_drain_finishes_the_open_stream_and_leaves_no_process(served):
    stream = served.openai.completions.create(model="one", **ENDLESS | {"n": 4})
    next(stream)
    for process in served.job.processes():  # As a service manager does.
        process.terminate()
    assert sum(bool(choice.finish_reason) for chunk in stream for choice in chunk.choices) == 4
    assert served.job.status() == 0
    assert "Traceback" not in served.job.output


@pytest.mark.heavy
def test_adapters_ranks_a_broken_checkpoint_and_a_killed_gateway(checkpoint, reference, tmp_path):
    loras = [str(adapters.save(tmp_path / str(seed), checkpoint, seed)) for seed in range(2)]
    (tmp_path / "empty").mkdir()
    models = {
        "base": {"model": str(checkpoint), "lora": {"first": loras[0]}, "allow_adapter_updates": True},
        "split": {"model": str(checkpoint), "world_size": 2},
        "broken": str(tmp_path / "empty"),
    }
    with serving(tmp_path, models) as served:
        assert "config.json" in served.post("/v1/completions", 503, model="broken", prompt="a")["message"]
        served.post("/v1/load_lora_adapter?model=base", lora_name="second", lora_path=loras[1])
        for name, path in zip(("first", "second"), loras, strict=True):
            assert complete(served, name) == expected(adapters.reference(checkpoint, path))
            assert "in the body" in served.post(f"/v1/completions?model={name}", 404, prompt="a")["message"]
        assert complete(served, "split") == expected(reference)
        assert [name for name, status in statuses(served).items() if status != "loaded"] == ["broken"]
        served.job.process.kill()
        server.wait_for(lambda: not served.job.processes())


@pytest.mark.heavy
def test_the_routes_for_agents_retrieval_and_training(checkpoint, reference, tmp_path):
    anthropic = pytest.importorskip("anthropic")
    scoring_models.save(tmp_path / "ranker")
    models = {"policy": {"model": str(checkpoint), "allow_weight_updates": True}, "ranker": str(tmp_path / "ranker")}
    with serving(tmp_path, models, "--max_body_bytes", 2000, api_key="secret") as served:
        client = anthropic.Anthropic(base_url=served.url, api_key="secret", max_retries=0)
        with client.messages.stream(model="policy", messages=CHAT, max_tokens=3) as stream:
            message = stream.get_final_message()
        assert client.messages.count_tokens(model="policy", messages=CHAT).input_tokens == message.usage.input_tokens
        with pytest.raises(anthropic.NotFoundError) as caught:
            client.messages.create(model="claude", messages=CHAT, max_tokens=3)
        assert caught.value.body["error"]["type"] == "not_found_error"

        ranked = served.post("/v1/rerank", model="ranker", query="a", documents=["b", "c"])["results"]
        scores = served.post("/v1/score", model="ranker", text_1="a", text_2=["b", "c"])["data"]
        assert ranked[0]["relevance_score"] == max(item["score"] for item in scores)
        assert served.post("/classify", model="ranker", input="a")["model"] == "ranker"

        assert served.http.post("/sleep?model=policy&level=1").status_code == 200
        assert served.http.get("/is_sleeping?model=policy").json() == {"is_sleeping": True}
        assert served.http.post("/sleep?model=ranker").status_code == 403
        assert served.http.post("/wake_up?model=policy").status_code == 200
        assert served.http.post("/reset_prefix_cache?model=policy").json() == {"success": True}
        body = save({name: -tensor for name, tensor in load_file(checkpoint / "model.safetensors").items()})
        binary = {"Content-Type": "application/octet-stream"}
        assert served.http.post("/update_weights?model=policy", content=body, headers=binary).status_code == 200
        assert complete(served, "policy") != expected(reference)
        served.post("/update_weights_from_disk", model="policy", model_path=str(checkpoint))
        assert complete(served, "policy") == expected(reference)

        response = served.http.post("/tokenize?model=policy", json={"prompt": "a"}, headers={"X-Request-Id": "mine"})
        assert response.headers.get_list("x-request-id") == ["mine"]
        process_of(served, "policy").kill()
        server.wait_for(lambda: statuses(served) == {"policy": "failed", "ranker": "loaded"})
        assert "restart the server" in served.post("/v1/completions", 503, model="policy", prompt="a")["message"]


@pytest.mark.heavy
def test_a_model_makes_room_in_a_memory_budget(checkpoint, other_checkpoint, tmp_path):
    with serving(tmp_path, {"one": str(checkpoint), "two": str(other_checkpoint)}, "--max_memory_gb", 0.05) as served:
        process = process_of(served, "one")
        complete(served, "two")
        assert statuses(served) == {"one": "unloaded", "two": "loaded"}
        server.wait_for(lambda: not process.is_running())


@pytest.mark.heavy
def test_the_example(checkpoint, other_checkpoint, tmp_path):
    models = yaml.safe_load((ROOT / "examples/several_models.yaml").read_text())["models"]
    for entry, path in zip(models.values(), (checkpoint, other_checkpoint), strict=True):
        entry["model"] = str(path)
        entry.pop("max_seq_len", None)
    with serving(tmp_path, models) as served:
        output = jobs.succeeds(sys.executable, ROOT / "examples/several_models.py", served.url)
    assert "chat: loaded\nembed: loaded" in output

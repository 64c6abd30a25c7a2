"""The routes of a training loop."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save

from autodeploy import LLM, SamplingParams
from tests.support import server
from tests.support.training import Versions

BINARY = {"Content-Type": "application/octet-stream"}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return Versions(tmp_path_factory.mktemp("llama"), "llama", torch.float32, num_hidden_layers=1)


@pytest.fixture(scope="module")
def llm(versions):
    with LLM(versions.old_folder, mode="transformers", num_threads=1) as llm:
        yield llm


@pytest.fixture
def served(llm, versions):
    with server.thread(llm, allow_weight_updates=True, max_body_bytes=1000, max_update_bytes=10**6) as served:
        yield served
    llm.wake_up()
    llm.update_weights(versions.old)


def answer(served, status=200):
    reply = served.post("/v1/completions", status, prompt="Hi", max_tokens=3, temperature=0, logprobs=1)
    return reply["choices"] if status == 200 else reply["message"]


def as_body(state_dict):
    return save({name: tensor.clone() for name, tensor in state_dict.items()})


def test_weights_come_in_the_body_or_from_disk(served, llm, versions, tmp_path):
    old = answer(served)
    llm.update_weights(versions.new)
    new = answer(served)
    versions.module.save_pretrained(tmp_path, max_shard_size="50KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    for path in (versions.new_folder, versions.new_folder / "model.safetensors", tmp_path):
        reply = served.http.post("/update_weights", content=as_body(versions.old), headers=BINARY)
        assert reply.json() == {"success": True, "num_tensors": len(versions.old)}
        assert answer(served) == old != new
        served.post("/update_weights_from_disk", model_path=str(path))
        assert answer(served) == new


def test_a_bad_update_gets_its_cause_and_changes_nothing(served, versions, tmp_path):
    old = answer(served)
    pickled = io.BytesIO()
    torch.save(versions.new, pickled)
    for body, status, message in [
        (pickled.getvalue(), 400, "safetensors.torch.save"),
        (as_body(versions.new)[:-1], 400, "safetensors.torch.save"),
        (b"", 400, "safetensors.torch.save"),
        (as_body(versions.new | {"model.norm.weight": torch.ones(3)}), 400, "has the shape [3]"),
        (bytes(10**6 + 1), 413, "--max_update_bytes"),
    ]:
        reply = served.http.post("/update_weights", content=body)
        assert message in server.checked_error(reply.json(), status)["message"]
    (tmp_path / "pytorch_model.bin").write_bytes(pickled.getvalue())
    for path in (tmp_path, tmp_path / "pytorch_model.bin", tmp_path / "missing", "\0"):
        assert served.post("/update_weights_from_disk", 400, model_path=str(path))["param"] == "model_path"
    assert answer(served) == old


def test_sleep_and_wake_up_as_the_clients_of_vllm_call_them(served):
    old = answer(served)
    assert served.http.post("/reset_prefix_cache").json() == {"success": True}
    assert served.http.post("/sleep", params={"level": 1}).status_code == 200
    for tag in ("weights", "kv_cache"):
        assert served.http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert "asleep" in answer(served, 503)
        assert served.http.get("/health").status_code == served.http.get("/health_generate").status_code == 200
        assert served.http.post("/wake_up", params={"tags": [tag]}).status_code == 200
    assert served.http.get("/is_sleeping").json() == {"is_sleeping": False}
    for path in ("/sleep?level=3", "/sleep?mode=abort", "/wake_up?tags=all"):
        assert served.http.post(path).status_code == 400
    assert answer(served) == old


def test_a_request_gets_503_while_a_sleep_waits_for_an_open_one(served, llm):
    may_go_on = threading.Event()

    def pause(*_):
        may_go_on.wait()

    running = llm.generate_async([1, 2], SamplingParams(max_tokens=2, ignore_eos=True, logits_processor=pause))
    with ThreadPoolExecutor(1) as pool:
        sleep = pool.submit(served.http.post, "/sleep")
        try:
            server.wait_for(lambda: llm.refusal)
            assert "asleep" in answer(served, 503)
        finally:
            may_go_on.set()
    assert sleep.result().status_code == 200
    assert running.result().outputs[0].length == 2


def test_a_web_page_cannot_post_without_a_preflight(served):
    assert served.http.post("/sleep", headers={"Origin": "null"}).status_code == 415
    assert served.http.post("/sleep", data={"a": "form"}).status_code == 415
    assert served.http.get("/is_sleeping").json() == {"is_sleeping": False}


@pytest.mark.parametrize("enable_sleep_mode", [False, True])
def test_the_routes_need_their_flags(llm, versions, enable_sleep_mode):
    with server.thread(llm, enable_sleep_mode=enable_sleep_mode) as served:
        replies = [served.http.post(path) for path in ("/sleep", "/wake_up", "/reset_prefix_cache")]
        assert {reply.status_code for reply in replies} == {200 if enable_sleep_mode else 403}
        assert served.http.post("/update_weights", content=as_body(versions.new)).status_code == 403
        refusal = served.post("/update_weights_from_disk", 403, model_path=str(versions.new_folder))
        assert "--allow_weight_updates" in refusal["message"]

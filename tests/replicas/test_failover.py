"""The front and its replicas in one process, with pickle in the place of Ray."""

import asyncio
import pickle
import random
from contextlib import aclosing, closing, contextmanager
from itertools import pairwise
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from autodeploy import LLM, GuidedDecodingParams, LoRARequest, OptionError, RequestError, SamplingParams
from autodeploy.cli.ray_serve import configure
from autodeploy.core.outputs import CompletionOutput, EngineOutput
from autodeploy.distributed.ray_job import device_of
from autodeploy.errors import PromptTooLongError, RankError
from autodeploy.ray_serve import _parsed, build_app
from autodeploy.replicas.behind_proxy import BehindProxyMiddleware
from autodeploy.replicas.errors import ReplicaLostError
from autodeploy.replicas.executor import MAX_ATTEMPTS
from autodeploy.replicas.front import FrontLLM
from autodeploy.replicas.replay import Replay
from autodeploy.replicas.replica import Replica
from autodeploy.replicas.scaling import ReplicaPlan, Scaling
from autodeploy.serve.app import create_app
from autodeploy.serve.settings import ServerSettings
from tests.support import adapters, server, tiny, tiny_vision

OPTIONS = {"enable_lora": True, "max_seq_len": 4096, "num_threads": 1}


def sent(value):
    return pickle.loads(pickle.dumps(value))


class Pickled:
    """`Replicas` that are all one. Each number in `losses` ends a call after so many outputs."""

    def __init__(self, replica, losses=()):
        self.replica = replica
        self.losses = list(losses)
        self.error = ReplicaLostError
        self.chosen = []
        self.streamed = []

    async def generate(self, ticket, *arguments):
        left = self.losses.pop(0) if self.losses else None
        with ticket:
            self.chosen.append(ticket.choose(["a", "b"]))
            self.streamed.append([])
            async with aclosing(self.replica.generate(*sent(arguments))) as batches:
                async for batch in batches:
                    for output in batch:
                        if left == 0:
                            raise self.error("lost")
                        left = left and left - 1
                        self.streamed[-1] += [token for part in output.outputs for token in part.token_ids]
                        yield sent([output])
                        await asyncio.sleep(0)

    async def describe(self, counters):
        counters.update({"a": self.replica.counters(), "b": self.replica.counters()})
        return sent(self.replica.description)

    async def check_adapter(self, path):
        return sent(await self.replica.check_adapter(path))

    async def drain_stats(self):
        return self.replica.drain_stats()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("autodeploy.replicas.executor._PAUSES", [0] * MAX_ATTEMPTS)


@pytest.fixture(scope="module")
def replica(checkpoint):
    replica = Replica({"model": checkpoint, **OPTIONS}, on_failure=lambda error: None)
    yield replica
    replica.close()


@pytest.fixture(scope="module")
def alone(checkpoint):
    with LLM(checkpoint, **OPTIONS) as llm:
        yield llm


@contextmanager
def front(replica, losses=()):
    replicas = Pickled(replica, losses)
    with FrontLLM(replicas, 2) as llm:
        yield llm, replicas


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1, "seed": 3, "n": 3, "logprobs": 2, "prompt_logprobs": 1, "repetition_penalty": 1.3},
        {"temperature": 1, "seed": 4, "stop": ["never said"], "exclude_input_from_output": False},
        {"temperature": 1, "seed": 5, "guided_decoding": GuidedDecodingParams(regex="[aé日]{20}"), "ignore_eos": False},
    ],
)
def test_a_stream_that_loses_its_replica_goes_on_with_the_same_outputs(replica, alone, fields):
    params = SamplingParams(**{"max_tokens": 24, "ignore_eos": True} | fields)
    with front(replica, losses=[5, 2, 9]) as (llm, replicas):
        result = llm.generate_async("The sea", params, streaming=True).result(60)
    assert len(replicas.chosen) == 4
    assert result.outputs == alone.generate("The sea", params, use_tqdm=False).outputs


def test_a_stream_with_drafts_goes_on_with_the_same_outputs(alone, checkpoint):
    options = {"model": checkpoint, **OPTIONS, "speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}
    params = SamplingParams(max_tokens=60, ignore_eos=True, logprobs=0)
    with closing(Replica(options, on_failure=lambda error: None)) as drafting, front(drafting, [7]) as (llm, replicas):
        result = llm.generate_async("a", params, streaming=True).result(60)
        assert drafting.counters()["num_accepted_draft_tokens"] > 0
    assert replicas.chosen == ["a", "b"]
    assert result.outputs == alone.generate("a", params, use_tqdm=False).outputs


def test_a_stream_with_an_adapter_may_be_lost_anywhere_before_its_stop_string(replica, alone, checkpoint, tmp_path):
    lora = LoRARequest("red", 1, str(adapters.save(tmp_path, checkpoint)))
    fields = {"max_tokens": 24, "ignore_eos": True, "temperature": 1, "seed": 6, "n": 2, "logprobs": 1}
    fields |= {"presence_penalty": 0.5, "frequency_penalty": 0.5}
    texts = [output.text for output in alone.generate("a", SamplingParams(**fields), False, lora).outputs]
    params = SamplingParams(**fields, stop=[texts[0][10:14], texts[1][2:8] + "never"])  # Both hold text back.
    expected = alone.generate("a", params, False, lora).outputs
    assert [output.finish_reason for output in expected] == ["stop", "length"]
    for num_outputs in range(20):
        with front(replica, losses=[num_outputs]) as (llm, replicas):
            assert llm.generate_async("a", params, lora, streaming=True).result(60).outputs == expected
        assert replicas.chosen == ["a", "b"]


def test_a_request_avoids_the_replica_that_it_has_lost_although_its_prefix_is_there(replica):
    with front(replica, losses=[0]) as (llm, replicas):
        tiny.generate(llm, tiny.prompts(100)[0], max_tokens=1)
    assert replicas.chosen == ["a", "b"]


def test_a_call_that_ray_cancels_is_repeated(replica):
    with front(replica, losses=[2]) as (llm, replicas):
        replicas.error = asyncio.CancelledError
        result = llm.generate_async("a", SamplingParams(max_tokens=8, ignore_eos=True), streaming=True).result(60)
    assert (result.outputs[0].finish_reason, result.outputs[0].length) == ("length", 8)


@pytest.mark.parametrize("name", ["RayActorError", "NodeDiedError", "OutOfMemoryError"])
def test_each_way_in_which_ray_reports_a_death_is_a_loss(name):
    error = getattr(pytest.importorskip("ray.exceptions"), name)
    from autodeploy.replicas.deployments import HandleReplicas

    async def die(path):
        raise error(None)

    replicas = HandleReplicas(SimpleNamespace(check_adapter=SimpleNamespace(remote=die)))
    with pytest.raises(ReplicaLostError, match=name):
        asyncio.run(replicas.check_adapter("path"))


@pytest.mark.heavy
def test_a_replica_with_less_memory_than_the_first_refuses_what_it_cannot_hold(replica, checkpoint):
    options = {"model": checkpoint, **OPTIONS, "max_seq_len": 64}
    with closing(Replica(options, on_failure=lambda error: None)) as small, front(replica) as (llm, replicas):
        replicas.replica = small
        for ask in (
            lambda: llm.embed_async([1] * 200),
            lambda: llm.generate_async([1] * 64),
            lambda: llm.generate_async([1] * 60, SamplingParams(min_tokens=8, max_tokens=8)),
        ):
            with pytest.raises(PromptTooLongError, match="one replica has memory"):
                ask().result(10)


def test_behind_serve_s_proxy_a_route_prefix_changes_no_route(replica):
    with front(replica) as (llm, _):
        app = create_app(llm, ServerSettings(api_key="key", public_metrics=True))
        app.add_middleware(BehindProxyMiddleware)
        client = TestClient(app, root_path="/llm")
        for path, status in {"/health": 200, "/prometheus/metrics": 200, "/": 200, "/v1/models": 401}.items():
            response = client.get(f"/llm{path}")
            assert (response.status_code, "x-request-id" in response.headers) == (status, False)
        assert client.post("/llm/v1/messages").json()["type"] == "error"  # Anthropic's shape.


def test_the_front_s_gauges_are_the_sums_of_the_replicas(replica):
    with front(replica) as (llm, _), server.thread(llm) as served:
        assert served.series("trtllm_kv_cache_max_blocks") == 2 * replica.counters()["num_blocks"]
        assert served.series("trtllm_kv_cache_tokens_per_block") == 32


def test_requests_with_priorities_wait_in_the_replicas_which_order_them():
    plan = ReplicaPlan({"model": "m", "scheduling_policy": "priority"}, Scaling(), has_gpus=False)
    assert plan.deployment_options()["max_ongoing_requests"] > 64 + ServerSettings().max_queued_requests


def test_a_request_without_a_seed_draws_the_same_tokens_again(replica):
    params = SamplingParams(max_tokens=16, temperature=2, ignore_eos=True)
    with front(replica, losses=[8]) as (llm, replicas):
        first, second = (llm.generate_async("a", params, streaming=True).result(60).outputs[0] for _ in range(2))
    assert replicas.streamed[:2] == [first.token_ids[:8], first.token_ids]
    assert first.token_ids != second.token_ids


def test_a_request_is_given_up_when_it_loses_every_replica(replica):
    with front(replica, losses=[1] * 9) as (llm, replicas), pytest.raises(RequestError, match="in a row were lost"):
        llm.generate_async("a", SamplingParams(max_tokens=8, ignore_eos=True), streaming=True).result(60)
    assert len(replicas.chosen) == MAX_ATTEMPTS


def outputs_of(tokens, rng):
    """A stream of these tokens in random pieces, with a letter for each."""
    cuts = sorted({0, len(tokens), *rng.choices(range(len(tokens)), k=4)})
    for start, stop in pairwise(cuts):
        part = tokens[start:stop]
        reason = "stop" if stop == len(tokens) else None
        yield EngineOutput([CompletionOutput(0, bytes(part).decode(), part, finish_reason=reason)], bool(reason))


def test_attempts_may_cut_an_answer_anywhere():
    rng = random.Random(0)
    for _ in range(200):
        tokens = rng.choices(range(97, 123), k=rng.randint(1, 12))
        replay = Replay()
        parts = []
        for is_last in (False, False, True):
            replay.restart()
            outputs = list(outputs_of(tokens, rng))
            for output in outputs if is_last else outputs[: rng.randrange(len(outputs))]:
                new = replay.take_new(output)
                parts += new.outputs if new else []
        assert [token for part in parts for token in part.token_ids] == tokens
        assert "".join(part.text for part in parts) == bytes(tokens).decode()
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]


@pytest.mark.parametrize(("tokens", "reason"), [([1, 9, 3, 4], None), ([1, 2], "stop")])
def test_other_tokens_are_an_error_and_never_joined(tokens, reason):
    replay = Replay()
    replay.take_new(EngineOutput([CompletionOutput(0, token_ids=[1, 2, 3])]))
    replay.restart()
    with pytest.raises(RequestError, match="different tokens"):
        replay.take_new(EngineOutput([CompletionOutput(0, token_ids=tokens, finish_reason=reason)]))


def test_an_abort_reaches_the_engine_and_a_shutdown_fails_the_rest(replica):
    params = SamplingParams(max_tokens=4000, ignore_eos=True, n=2, temperature=1)
    replica.drain_stats()  # Those of earlier tests.
    with front(replica) as (llm, _):
        aborted, left_open = (llm.generate_async("a", params, streaming=True) for _ in range(2))
        next(aborted)
        aborted.abort()
        assert [output.finish_reason for output in aborted.result(60).outputs] == ["cancelled"] * 2
    with pytest.raises(RequestError, match="shut down"):
        left_open.result(60)
    server.wait_for(lambda: replica._executor.progress() is None)
    assert len(replica.drain_stats()) < 1000  # The records of 4,000 steps would fill the list.


def test_a_prompt_goes_where_its_prefix_is_and_a_new_one_where_it_is_its_turn(replica):
    first, second = tiny.prompts(100, 100)
    with front(replica) as (llm, replicas):
        for prompt in (first, second, [*second, 1], [*first, 2], [*first, 3]):
            tiny.generate(llm, prompt, max_tokens=1)
    assert replicas.chosen == ["a", "b", "b", "a", "a"]


def test_the_server_runs_on_the_front_with_adapters_and_stored_responses(replica, alone, checkpoint, tmp_path):
    path = str(adapters.save(tmp_path / "red", checkpoint))
    chat = {"model": "red", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
    answers = []
    with front(replica, losses=[0]) as (llm, _):
        for each in (llm, alone):
            with server.thread(each, allow_adapter_updates=True) as served:
                refusal = served.post("/v1/load_lora_adapter", 400, lora_name="x", lora_path=str(tmp_path))
                served.post("/v1/load_lora_adapter", lora_name="red", lora_path=path)
                with_adapter = served.post("/v1/chat/completions", **chat, logprobs=True)["choices"]
                settings = {"max_output_tokens": 16, "temperature": 0}
                stored = served.post("/v1/responses", input="Hi", **settings)
                continued = served.post("/v1/responses", input="And?", previous_response_id=stored["id"], **settings)
                vectors = served.post("/v1/embeddings", input=["a", "bc"])["data"]
                answers.append((refusal, with_adapter, continued["output"][0]["content"], vectors))
                for route in ("/health", "/health_generate", "/v1/models", "/metrics", "/prometheus/metrics"):
                    served.http.get(route).raise_for_status()
    assert answers[0] == answers[1]


@pytest.mark.heavy
def test_a_replica_places_the_images_that_the_front_has_prepared(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "pickle", pytest.importorskip("ray.cloudpickle"))  # A processor has a local class.
    folder = tiny_vision.save(tmp_path, "qwen2_5_vl")
    chats = [tiny_vision.chat(tiny_vision.make_image(seed), "What is it?" * 8) for seed in (0, 1, 1)]
    with closing(Replica({"model": folder}, on_failure=lambda error: None)) as replica, LLM(folder) as alone:
        with front(replica) as (llm, replicas):
            answers = [tiny.generate(llm, chat, max_tokens=4, logprobs=0).outputs for chat in chats]
        assert answers == [tiny.generate(alone, chat, max_tokens=4, logprobs=0).outputs for chat in chats]
    assert replicas.chosen == ["a", "b", "b"]


def test_each_rank_reserves_its_threads_and_its_gpu():
    options = {"model": "m", "device": "auto", "world_size": 8, "num_threads": 2}
    plan = ReplicaPlan(options, Scaling(min_replicas=0, max_replicas=4), has_gpus=True)
    deployment = plan.deployment_options()
    assert (plan.llm_options["device"], plan.llm_options["orchestrator_type"]) == ("cuda", "ray")
    assert deployment["placement_group_bundles"] == [{"CPU": 2, "GPU": 1}] * 8
    assert deployment["max_ongoing_requests"] > 256
    expected = {"min_replicas": 0, "initial_replicas": 1, "max_replicas": 4, "target_ongoing_requests": 128}
    assert deployment["autoscaling_config"] == expected


def test_rank_0_finds_the_gpu_that_ray_has_reserved_for_it():
    assert [device_of("5", None), device_of("5", "4, 5"), device_of("GPU-b", "GPU-b")] == ["cuda:5", "cuda:1", "cuda:0"]
    with pytest.raises(RankError, match="CUDA_VISIBLE_DEVICES"):
        device_of("5", "0,1")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": None}, "need a model"),
        ({"num_replica": 2}, "Did you mean 'num_replicas'"),
        ({"num_replicas": 0}, "not valid"),
        ({"max_seq_len": False}, "not valid"),
        ({"port": 80}, "http_options.port"),
        ({"min_replicas": 2}, "needs --max_replicas"),
        ({"num_replicas": 2, "max_replicas": 3}, "not both"),
        ({"min_replicas": 3, "max_replicas": 2}, "is above"),
        ({"keep_loaded": True}, "an application of its own"),
        ({"allow_weight_updates": True}, "new weights"),
        ({"speculative_config": {"decoding_type": "Oracle"}}, "Oracle"),
        ({"data_parallel_size": 2}, "takes the place of data_parallel_size"),
        ({"device": "cuda:1"}, "Ray chooses the GPUs"),
    ],
)
def test_a_config_file_s_bad_arguments_are_refused(args, message):
    with pytest.raises(OptionError, match=message):
        build_app({"model": "m"} | args)


@pytest.mark.parametrize("is_on", [True, False])
def test_a_config_file_turns_switches_on_and_off(is_on):
    settings, options, _ = configure(_parsed({"model": "m", "auto_speculation": is_on, "public_metrics": is_on}))
    assert (options["auto_speculation"], settings.public_metrics) == (is_on, is_on)

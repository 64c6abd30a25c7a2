"""A real Ray cluster of two nodes with two CPUs each. `make test-ray` runs this in the namespace that it needs."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import yaml

from autodeploy import LLM
from tests.support import adapters, jobs, namespace, ray_cluster, server
from tests.support.paths import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not find_spec("ray"), reason="`make test-ray` installs Ray.")]

COMPLETIONS = "/v1/completions"
LONG = {"max_tokens": 2000, "ignore_eos": True, "temperature": 1}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not namespace.is_isolated():
        pytest.fail(namespace.NO_NAMESPACE, pytrace=False)
    with ray_cluster.running(AD_CACHE_DIR=str(tmp_path_factory.mktemp("cache")), AD_CACHE_MAX_GB="1") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def plain(checkpoint):
    llm = LLM(checkpoint, max_seq_len=4096, enable_lora=True, num_threads=1)
    with llm, server.thread(llm, allow_adapter_updates=True) as served:
        yield served


def text_of(chunks):
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def streams_through(served, bodies, event):
    """Calls `event` once all these streams have begun, and returns their texts."""
    begun = threading.Barrier(len(bodies) + 1, timeout=120)

    def read(body):
        with served.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as response:
            lines = response.iter_lines()
            first = next(lines)
            begun.wait()
            return text_of(server.events([first, *lines]))

    with ThreadPoolExecutor(len(bodies)) as pool:
        texts = pool.map(read, bodies)
        begun.wait()
        event()
        return list(texts)


def alone(served, bodies):
    return [text_of([served.post(COMPLETIONS, **body)]) for body in bodies]


def answering_replicas(served, **body):
    """Sends some requests, and returns the names of the replicas that have taken steps since the last call."""
    for _ in range(4):
        served.post(COMPLETIONS, prompt="a", max_tokens=1, **body)
    return {record["replica"] for record in served.http.get("/metrics").json()}


def test_streams_adapters_and_stored_responses_outlive_a_replica(cluster, plain, checkpoint, tmp_path):
    flags = ["--num_replicas", 2, "--num_threads", 2, "--max_seq_len", 4096, "--allow_adapter_updates"]
    adapter = {"lora_name": "red", "lora_path": str(adapters.save(tmp_path / "red", checkpoint))}
    bodies = [LONG | {"prompt": f"Tale {seed}", "seed": seed, "model": "red" * (seed % 2)} for seed in range(8)]
    short = {"max_output_tokens": 16, "temperature": 0}
    with ray_cluster.serving(cluster, checkpoint, *flags, "--log_level", "info") as served:
        assert list(map(len, cluster.actors(":Engine"))) == [1, 1]
        stored = []
        for each in (served, plain):
            each.post("/v1/load_lora_adapter", **adapter)
            stored.append(each.post("/v1/responses", input="Hi", **short)["id"])
        first_names = answering_replicas(served, model="red")
        assert len(first_names) == 2

        assert streams_through(served, bodies, cluster.replicas()[0].kill) == alone(plain, bodies)
        assert ray_cluster.LOST in "".join(served.log)

        server.wait_for(lambda: answering_replicas(served, model="red") - first_names)  # Its replacement.
        assert streams_through(served, bodies, cluster.mailbox().kill) == alone(plain, bodies)
        assert "mailbox is lost" in "".join(served.log)
        ours, expected = (
            each.post("/v1/responses", input="And?", previous_response_id=previous, **short)["output"][0]["content"]
            for each, previous in zip((served, plain), stored, strict=True)
        )
        assert ours == expected

        stop = lambda: served.job.process.send_signal(signal.SIGTERM)  # noqa: E731
        assert streams_through(served, bodies[:2], stop) == alone(plain, bodies[:2])  # They are drained.
        assert served.job.process.wait(120) == 0
    server.wait_for(lambda: not cluster.replicas())


def test_streams_outlive_a_rank(cluster, checkpoint):
    flags = ["--num_replicas", 2, "--world_size", 2, "--num_threads", 1, "--max_seq_len", 4096, "--log_level", "info"]
    bodies = [LONG | {"prompt": f"Tale {seed}", "seed": seed, "max_tokens": 300} for seed in range(4)]
    with ray_cluster.serving(cluster, checkpoint, *flags) as served:
        ranks = [process for on_node in cluster.actors("ray::_Rank") for process in on_node]
        assert len(ranks) == 2
        texts = streams_through(served, bodies, ranks[0].kill)
        assert ray_cluster.LOST in "".join(served.log)
        assert texts == streams_through(served, bodies, lambda: None)
    server.wait_for(lambda: not cluster.replicas() and not any(cluster.actors("ray::_Rank")))


def test_the_gauges_of_a_full_replica_are_read_and_a_hung_one_is_replaced(cluster, plain, checkpoint):
    flags = ["--num_threads", 1, "--max_seq_len", 4096, "--max_batch_size", 2, "--log_level", "info"]
    bodies = [LONG | {"prompt": f"Tale {seed}", "seed": seed} for seed in range(2)]
    with ray_cluster.serving(cluster, checkpoint, *flags) as served:
        num_blocks = server.wait_for(lambda: served.series("trtllm_kv_cache_max_blocks"))
        with load(served, 8, bodies[0]):
            server.wait_for(lambda: served.series("trtllm_num_requests_running") == 2)
            server.wait_for(lambda: served.series("trtllm_num_requests_waiting") == 6)  # The replica holds only one.
            assert 0 < served.series("trtllm_kv_cache_utilization") < 1
        server.wait_for(lambda: served.series("trtllm_num_requests_running") == 0)

        (hung,) = cluster.replicas()
        assert streams_through(served, bodies, hung.suspend) == alone(plain, bodies)
        hung.kill()  # Ray only asks it to exit.
        server.wait_for(lambda: served.series("trtllm_kv_cache_max_blocks") == num_blocks)


def test_an_idle_application_scales_to_zero_while_it_is_scraped_and_wakes(cluster, plain, checkpoint):
    flags = ["--num_threads", 1, "--max_seq_len", 4096, "--min_replicas", 0, "--max_replicas", 1]
    body = LONG | {"prompt": "Tale", "seed": 1}
    with ray_cluster.serving(cluster, checkpoint, *flags, "--downscale_delay_s", 5) as served:

        def is_at_zero():
            time.sleep(0.2)
            served.http.get("/health").raise_for_status()
            return served.series("trtllm_kv_cache_max_blocks") == 0 and not cluster.replicas()

        server.wait_for(is_at_zero)
        assert [text_of(served.stream(COMPLETIONS, **body))] == alone(plain, [body])


def test_a_model_that_cannot_load_gives_its_reason(cluster, tmp_path):
    command = [sys.executable, "-m", "autodeploy", "ray-serve", tmp_path, "--port", 0, "--num_threads", 1]
    with jobs.running(*command, **cluster.variables) as job:
        assert job.status() == 1
    reason = job.output.partition("autodeploy: error: The replicas cannot start:")[2]
    assert "config.json" in reason.partition("\n")[0], job.output


@contextmanager
def load(served, clients, body):
    """Keeps so many requests open. It gives the list of their texts."""
    texts = []
    done = threading.Event()

    def send():
        while not done.is_set():
            texts.append(text_of(served.stream(COMPLETIONS, **body)))

    with ThreadPoolExecutor(clients) as pool:
        sending = [pool.submit(send) for _ in range(clients)]
        try:
            yield texts
        finally:
            done.set()
        for future in sending:
            future.result()


def test_the_example_config_scales_from_one_replica_to_two_and_back(cluster, plain, checkpoint, tmp_path):
    config = yaml.safe_load((ROOT / "examples/ray/serve_config.yaml").read_text())
    quick = {"max_replicas": 2, "target_ongoing_requests": 1, "upscale_delay_s": 0, "downscale_delay_s": 1}
    config["applications"][0]["args"] |= {"model": str(checkpoint), "max_batch_size": 4, "max_queued_requests": 0}
    config["applications"][0]["args"] |= quick
    body = LONG | {"prompt": "Tale", "seed": 1}
    with ray_cluster.serving_config(cluster, config, tmp_path) as served:
        assert len(cluster.replicas()) == 1
        served.post(COMPLETIONS, 400, prompt="a", n=9, temperature=1)
        assert served.http.get("/version", headers={"X-Request-Id": "mine"}).headers["x-request-id"] == "mine"
        server.wait_for(lambda: "request id=mine " in "".join(served.log))
        with load(served, 6, body) as texts:
            server.wait_for(lambda: len(texts) >= 6)
            served.post(COMPLETIONS, 429, prompt="a", n=8, temperature=1)
            server.wait_for(lambda: len({record["replica"] for record in served.http.get("/metrics").json()}) == 2)
        assert set(texts) == set(alone(plain, [body]))
        with served.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as response:
            next(response.iter_lines())  # This client hangs up.
        server.wait_for(lambda: len(cluster.replicas()) == 1)
        assert alone(served, [body]) == texts[:1]


@pytest.mark.parametrize("scenario", ["ranks", "ranks_of_an_actor", "data", "data_on_ranks"])
def test_scenario(cluster, checkpoint, scenario):
    output = jobs.succeeds(
        sys.executable, "-m", "tests.scripts.ray_scenarios", scenario, checkpoint, **cluster.variables
    )
    assert "The scenario has passed." in output
    server.wait_for(lambda: not any(cluster.actors("ray::_GroupRemover")))


def test_the_batch_example(cluster, checkpoint):
    output = jobs.succeeds(sys.executable, ROOT / "examples/ray/batch.py", checkpoint, **cluster.variables)
    assert output.count("Answer: ") == 3


def test_streams_outlive_a_node(cluster, plain, checkpoint):
    """This must be the last test, since the cluster is then left with one node."""
    flags = ["--num_replicas", 2, "--num_threads", 2, "--max_seq_len", 4096, "--log_level", "info"]
    bodies = [LONG | {"prompt": f"Tale {seed}", "seed": seed} for seed in range(8)]
    with ray_cluster.serving(cluster, checkpoint, *flags) as served:
        assert streams_through(served, bodies, cluster.kill_second_node) == alone(plain, bodies)
        assert ray_cluster.LOST in "".join(served.log)

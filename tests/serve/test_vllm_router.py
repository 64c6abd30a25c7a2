"""Two servers behind a real vllm-router, on loopback."""

import json
import socket
import sys
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from autodeploy import LLM
from tests.support import jobs, server, tiny

pytestmark = pytest.mark.heavy
pytest.importorskip("vllm_router")

# The package's own command needs further libraries, for features that these tests leave alone.
ROUTER = """
import json, sys
from vllm_router.router import Router
from vllm_router.router_args import RouterArgs
Router.from_args(RouterArgs(**json.loads(sys.argv[1]))).start()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def workers(checkpoint):
    """The servers, each with the endpoint of its events."""
    with ExitStack() as stack:
        found = {}
        for _ in range(2):
            endpoint = f"tcp://127.0.0.1:{free_port()}"
            events = {"enable_kv_cache_events": True, "endpoint": endpoint, "bind": True}
            llm = stack.enter_context(LLM(checkpoint, kv_events_config=events))
            found[stack.enter_context(server.thread(llm, served_model_name="m"))] = endpoint
        yield found


@contextmanager
def routed(workers, **options):
    port = free_port()
    options |= {"host": "127.0.0.1", "port": port, "prometheus_host": "127.0.0.1", "prometheus_port": free_port()}
    options |= {"worker_urls": [worker.url for worker in workers], "worker_startup_check_interval": 1}
    command = [sys.executable, "-c", ROUTER, json.dumps(options | {"log_level": "error"})]
    with jobs.running(*command, HF_HUB_OFFLINE="1") as job, server.Served(f"http://127.0.0.1:{port}") as router:

        def is_up():
            assert job.process.poll() is None, job.process.stdout.read()
            with suppress(httpx.TransportError):
                return router.http.get("/health").is_success

        server.wait_for(is_up)
        yield router


def cached_tokens(served, prompt):
    usage = served.post("/v1/completions", model="m", prompt=prompt, max_tokens=1)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_chats_stream_through_the_default_policy(workers):
    request = {"model": "m", "messages": [{"role": "user", "content": "Hello " * 9}], "temperature": 0, "max_tokens": 9}
    with routed(workers) as router:
        chunks = router.openai.chat.completions.create(**request, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert text == next(iter(workers)).openai.chat.completions.create(**request).choices[0].message.content


def test_events_lead_the_router_to_prefixes_that_it_has_never_seen(workers):
    sources = [f"{worker.url}={endpoint}" for worker, endpoint in workers.items()]
    prompts = iter(tiny.prompts(*[100] * 40, seed=7))
    options = {"kv_event_source": sources, "kv_event_block_size": 32, "kv_event_model": "m"}
    with routed(workers, policy="kv_aware", **options) as router:
        hits = []

        def has_hit_twelve_times_in_a_row():
            """The first events may come before the router has subscribed. By chance, half of the requests would hit."""
            prompt = next(prompts)
            worker = list(workers)[prompt[0] % 2]
            assert cached_tokens(worker, prompt) == 0
            worker.post("/v1/completions", prompt="a", max_tokens=20)  # Meanwhile, the router reads the event.
            hits.append(cached_tokens(router, prompt))
            return hits[-12:] == [96] * 12

        assert any(has_hit_twelve_times_in_a_row() for _ in range(40)), hits

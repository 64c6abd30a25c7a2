"""Who may ask, how much is taken, and how requests and servers end."""

import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from autodeploy import LLM, OptionError, SamplingParams
from autodeploy.serve.run import bind, serve
from autodeploy.serve.settings import ServerSettings
from tests.support import jobs, server, tiny

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": [1], "max_tokens": 1}
LONG = {"prompt": [1] * 40, "max_tokens": 350, "ignore_eos": True, "detokenize": False}


@pytest.fixture(scope="module")
def model(checkpoint):
    with LLM(checkpoint, num_threads=1, max_batch_size=2) as llm:
        yield llm


class Gate:
    """A logits processor that holds the engine at its third token."""

    def __init__(self):
        self.calls = 0
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, *arguments):
        self.calls += 1
        if self.calls == 3:
            self.reached.set()
            self.opened.wait(120)


@contextmanager
def held(llm):
    gate = Gate()
    with server.steered(llm, lambda: gate):
        try:
            yield gate
        finally:
            gate.opened.set()


def connect(served):
    return socket.create_connection(("127.0.0.1", httpx.URL(served.url).port))


def sent(served, body):
    """A connection on which a request has been sent."""
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    (connection := connect(served)).sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


def refuses_connections(served):
    try:
        connect(served).close()
    except ConnectionError:
        return True
    return False


def count_tokens(chunks):
    return sum(len(choice["token_ids"]) for chunk in chunks for choice in chunk["choices"])


def test_the_key_guards_all_but_health(model):
    with server.thread(model, api_key="sesame") as served:
        served.post(COMPLETIONS, **SHORT)
        assert served.http.get("/version", headers={"Host": "behind-a-proxy.test"}).status_code == 200
        for wrong in (b"Bearer sesam", b"Bearer sesame2", b"Basic sesame", b"sesame", b"Bearer \xe9"):
            server.checked_error(served.http.get("/v1/models", headers={"Authorization": wrong}).json(), 401)
        del served.http.headers["Authorization"]
        routes = served.server.config.app.openapi()["paths"]
        answers = {path: served.http.request(next(iter(routes[path])), path, json={}) for path in routes}
        open_paths = {path for path, response in answers.items() if response.status_code != 401}
        assert open_paths - {"/"} == {"/health", "/health_generate"}
        assert answers["/health"].status_code == answers["/health_generate"].status_code == 200


def test_a_web_page_cannot_use_a_local_server(model):
    with server.thread(model) as served:

        def status(headers):
            return served.http.post(COMPLETIONS, content=json.dumps(SHORT), headers=headers).status_code

        as_json = {"Content-Type": "application/json; charset=utf-8"}
        for host in ("localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:1"):
            assert status(as_json | {"Host": host, "Sec-Fetch-Site": "same-origin"}) == 200
        for host in ("rebound.test:8000", "localhost.rebound.test", "127.0.0.1.rebound.test"):
            assert status(as_json | {"Host": host}) == 403
        for headers in ({}, {"Content-Type": "text/plain"}, {"Content-Type": "text/plain; application/json"}):
            assert status(headers) == 415
        assert served.http.get("/metrics", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        preflight = {"Origin": "http://page.test", "Access-Control-Request-Method": "POST"}
        assert "access-control-allow-origin" not in served.http.options(COMPLETIONS, headers=preflight).headers


def test_the_size_of_a_body_is_limited(model):
    body = json.dumps(SHORT).encode()
    headers = {"Content-Type": "application/json"}
    with server.thread(model, max_body_bytes=100) as served:
        for size, status in ((100, 200), (101, 413)):
            for content in (body.ljust(size), iter([body, b" " * (size - len(body))])):  # With a length, and without.
                assert served.http.post(COMPLETIONS, content=content, headers=headers).status_code == status


def test_a_full_queue_answers_429(model):
    with server.thread(model, max_queued_requests=1) as served, ThreadPoolExecutor() as pool, held(model) as gate:
        assert "Split it up" in served.post(COMPLETIONS, 400, **SHORT, n=4)["message"]
        replies = [pool.submit(served.post, COMPLETIONS, **LONG | {"max_tokens": 5, "n": n}) for n in (1, 2)]
        server.wait_for(lambda: served.server.service.num_open == 3)
        rejection = served.http.post(COMPLETIONS, json=SHORT | {"stream": True})
        server.checked_error(rejection.json(), 429)
        assert (rejection.status_code, rejection.headers["Retry-After"]) == (429, "1")
        assert served.http.get("/health").status_code == 200
        gate.opened.set()
        assert [reply.result()["usage"]["completion_tokens"] for reply in replies] == [5, 10]
        served.post(COMPLETIONS, **SHORT, n=3)


@pytest.mark.parametrize("changes", [{}, {"stream": True}, {"stream": True, "prompt": [[1] * 40] * 3}], ids=len)
def test_a_hang_up_stops_the_work_and_frees_its_pages(model, changes):
    with server.thread(model) as served:
        with held(model) as gate:
            with sent(served, json.dumps(LONG | changes)):
                assert gate.reached.wait(120)
                assert served.http.get("/metrics").json()[-1]["kvCacheStats"]["usedNumBlocks"] > 0
            server.wait_for(lambda: served.server.service.num_open == 0)
            assert served.http.get("/health").status_code == 200  # By now, the loop has passed on the aborts.
        served.post(COMPLETIONS, **SHORT)
        assert served.http.get("/metrics").json()[-1]["kvCacheStats"]["usedNumBlocks"] == 0
        assert gate.calls <= 4


@pytest.mark.parametrize("late", [b"\r\n", b"GET /health HTTP/1.1\r\n\r\n", b"x" * 3_000_000], ids=len)
def test_a_hang_up_is_seen_after_further_bytes(model, late):
    with server.thread(model) as served, held(model) as gate:
        with sent(served, json.dumps(LONG)) as connection:
            assert gate.reached.wait(120)
            connection.settimeout(20)
            connection.sendall(late)
            assert served.http.get("/health").status_code == 200  # By now, the server has read some of them.
        server.wait_for(lambda: served.server.service.num_open == 0, seconds=20)


@pytest.mark.parametrize("comes_early", [True, False])
def test_a_connection_goes_on_after_a_line_end_behind_a_body(model, comes_early):
    second = b"\r\nGET /version HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    body = json.dumps(LONG | {"max_tokens": 4})
    with server.thread(model) as served, held(model) as gate, sent(served, body) as connection:
        assert gate.reached.wait(120)
        if not comes_early:
            gate.opened.set()
            server.wait_for(lambda: served.server.service.num_open == 0)
        connection.sendall(second)
        assert served.http.get("/health").status_code == 200
        gate.opened.set()
        replies = connection.makefile("rb").read()
    assert replies.count(b"HTTP/1.1 200 OK") == 2
    assert replies.index(b'"completion_tokens":4') < replies.index(b'"version"')


def test_more_texts_than_the_queue_holds_are_embedded_a_few_at_a_time(model, monkeypatch):
    texts = [str(number) for number in range(25)]
    embed_async = model.embed_async
    results = []
    num_unfinished = []

    def counting(*arguments, **options):
        results.append(embed_async(*arguments, **options))
        num_unfinished.append(sum(not result.finished for result in results))
        return results[-1]

    monkeypatch.setitem(vars(model), "embed_async", counting)
    for max_queued_requests in (0, 10):
        with server.thread(model, max_queued_requests=max_queued_requests) as served:
            reply = served.post("/v1/embeddings", input=texts)
        assert [item["embedding"] for item in reply["data"]] == model.embed(texts).tolist()
    assert max(num_unfinished) == 4


def test_slow_preparation_holds_up_nobody_and_ends_with_a_hang_up(model, monkeypatch):
    generate_async = model.generate_async
    waiting = []
    results = []
    go_on = threading.Event()

    def slowly(prompt, params, **options):
        if not params.guided_decoding:
            return generate_async(prompt, params, **options)
        waiting.append(prompt)
        go_on.wait(120)
        results.append(result := generate_async(prompt, params, **options))
        return result

    monkeypatch.setitem(vars(model), "generate_async", slowly)
    body = json.dumps({"prompt": [1], "response_format": {"type": "regex", "regex": "a{300}"}})
    with server.thread(model) as served:
        connections = [sent(served, body) for _ in range(6)]
        server.wait_for(lambda: served.server.service.num_open == 6 and len(waiting) == 4)
        served.post(COMPLETIONS, **SHORT)
        served.post(COMPLETIONS, prompt="long " * 30_000, truncate_prompt_tokens=5, max_tokens=1)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "response_format": {"type": "text"}, "max_tokens": 1}
        served.post("/v1/chat/completions", **chat, tools=[{"function": {"name": "f"}}])
        for connection in connections:
            connection.close()
        server.wait_for(lambda: served.server.service.num_open == 0)
        go_on.set()
        server.wait_for(lambda: len(results) == 4 and all(result.aborted() for result in results))
    assert len(waiting) == 4


def test_a_reader_who_is_behind_catches_up(model):
    result = model.generate_async([1], SamplingParams(max_tokens=5, ignore_eos=True), streaming=True)
    whole = tiny.generate(model, [1], max_tokens=9).outputs[0]  # It ends later.
    next(result).catch_up()
    assert (result.finished, result.outputs[0].token_ids_diff) == (True, whole.token_ids[:5])
    assert list(result) == []


@pytest.mark.parametrize("drain_seconds", [600, 0])
def test_open_streams_finish_or_get_an_error_at_the_deadline(model, drain_seconds):
    with (
        server.thread(model, drain_seconds=drain_seconds) as served,
        held(model) as gate,
        served.http.stream("POST", COMPLETIONS, json=LONG | {"stream": True}) as response,
    ):
        served.server.handle_exit(signal.SIGTERM, None)
        server.wait_for(lambda: refuses_connections(served))
        gate.opened.set()
        chunks = server.events(response.iter_lines())
    if drain_seconds:
        assert count_tokens(chunks) == 350
    else:
        assert "shutting down" in server.checked_error(chunks[-1], 503)["message"]


def test_the_death_of_the_engine_ends_the_server(checkpoint):
    with LLM(checkpoint, num_threads=1, mode="transformers") as llm, server.thread(llm) as served:
        with held(llm) as gate, served.http.stream("POST", COMPLETIONS, json=LONG | {"stream": True}) as response:
            llm._executor.fail(MemoryError("It broke."))
            gate.opened.set()
            assert "It broke." in server.checked_error(server.events(response.iter_lines())[-1], 503)["message"]
        server.checked_error(served.http.get("/health").json(), 503)
        served.post(COMPLETIONS, 503, **SHORT)
        server.wait_for(lambda: refuses_connections(served))


def test_a_taken_port_shows_before_the_model_loads():
    with bind("127.0.0.1", 0)[0] as loading:  # As another server holds it while its own model loads.
        settings = ServerSettings(host="127.0.0.1", port=loading.getsockname()[1])
        with pytest.raises(OptionError, match="another --host or --port"):
            serve(lambda: pytest.fail("The model was loaded."), settings)


def test_a_port_can_be_taken_again_at_once(model):
    with server.thread(model) as served:
        port = httpx.URL(served.url).port
        with pytest.raises(OptionError):
            bind("127.0.0.1", port)
        with connect(served) as connection:  # The server closes it first, so it lingers on the server's port.
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert b" 200 " in connection.makefile("rb").read()
    with bind("127.0.0.1", port)[0] as again:
        again.listen()


@pytest.mark.heavy
@pytest.mark.parametrize("launcher", ["alone", "mpich"])
def test_sigterm_drains(checkpoint, launcher):
    flags = ["--host", "127.0.0.1", "--max_batch_size", 1, "--drain_seconds", 600]
    with server.process(checkpoint, *flags, start=jobs.launcher(launcher, 2)) as served:
        with served.http.stream("POST", COMPLETIONS, json=LONG | {"stream": True, "n": 4}) as response:
            served.job.process.send_signal(signal.SIGTERM)
            assert count_tokens(server.events(response.iter_lines())) == 4 * 350
        assert served.job.status() == 0, served.job.output
        assert "Traceback" not in served.job.output


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="It finds the rank by its command line.")
def test_a_rank_that_dies_while_idle_ends_the_process(checkpoint):
    with server.process(checkpoint, "--world-size", 2) as served:
        served.post(COMPLETIONS, **SHORT)
        (rank,) = [
            process for process in served.job.processes() if "autodeploy.executor.rank_main" in process.cmdline()
        ]
        os.kill(rank.pid, signal.SIGKILL)
        server.wait_for(lambda: served.http.get("/health").status_code == 503)
        assert served.job.status() == 1
        assert "engine has stopped" in served.job.output

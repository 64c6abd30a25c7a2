"""What an operator sees and sets: the log, request ids, spans, probes, CORS and the time limit for reading."""

import http.client
import json
import logging
import os
import pty
import socket
import subprocess
import sys
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from autodeploy.cli.log_format import JsonFormatter, TextFormatter
from autodeploy.serve import run
from autodeploy.serve.settings import ServerSettings
from tests.support import jobs, server

pytestmark = pytest.mark.parametrize("llm", ["in turn"], indirect=True)

SECRET = "my private prompt"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def logged(caplog):
    """Waits for the fields of so many requests."""
    caplog.set_level(logging.INFO, "autodeploy")

    def records():
        return [record for record in caplog.records if record.name.endswith("request_log")]

    return lambda count: server.wait_for(lambda: len(records()) >= count and records())


def test_each_request_has_one_line_and_an_id(llm, logged):
    with server.thread(llm, served_model_name="m") as served:
        served.http.get("/health")
        request = {"model": "m", "prompt": SECRET, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
        reply = served.openai.completions.create(**request, extra_headers={"X-Request-Id": "mine-1"})
        refused = served.http.get("/a%0Ab status=200?key=secret", headers={"X-Request-Id": "x" * 129})
        good, bad = logged(2)
    assert reply._request_id == good.fields["id"] == "mine-1"
    assert refused.headers["x-request-id"] == bad.fields["id"] != "x" * 129
    line = json.loads(JsonFormatter(None).format(good))
    expected = {"level": "INFO", "status": 200, "model": "m", "path": "/v1/completions", "client": "127.0.0.1"}
    expected |= {"prompt_tokens": reply.usage.prompt_tokens, "completion_tokens": 3}
    assert line.items() >= expected.items()
    assert line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]
    assert SECRET not in str(line)
    (text,) = TextFormatter("m").format(bad).splitlines()
    assert " INFO [m] request id=" in text
    assert r' path="/a\nb status=200" status=404 ' in text
    assert "secret" not in text


def test_a_stream_that_fails_or_is_left_is_logged_as_such(llm, logged):
    def fail_at_the_third_token():
        calls = iter(range(2))
        return lambda *_: next(calls) and None

    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
    with server.thread(llm) as served:
        with server.steered(llm, fail_at_the_third_token):
            assert '"error"' in served.http.post("/v1/completions", json=body).text
        with served.http.stream("POST", "/v1/completions", json=body | {"n": 100}) as response:
            next(response.iter_lines())
        assert [record.fields["status"] for record in logged(2)] == [500, 499]


@contextmanager
def collector(protocol):
    """Yields the endpoint of an OTLP collector, and the list that gets its spans."""
    grpc = pytest.importorskip("grpc")
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    spans = []

    class Receiver(service.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans)
            return messages.ExportTraceServiceResponse()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            Receiver().Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response_only(200)
            self.end_headers()

    if protocol == "grpc":
        receiver = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(Receiver(), receiver)
        port = receiver.add_insecure_port("127.0.0.1:0")
        receiver.start()
        yield f"grpc://127.0.0.1:{port}", spans
        receiver.stop(0)
    else:
        with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
            threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
            yield f"http://127.0.0.1:{receiver.server_port}/v1/traces", spans
            receiver.shutdown()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_span_goes_to_the_endpoint_under_the_callers_trace(llm, protocol, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with collector(protocol) as (endpoint, spans), server.thread(llm, otlp_traces_endpoint=endpoint) as served:
        body = {"prompt": SECRET, "max_tokens": 3, "ignore_eos": True}
        served.http.post("/v1/completions", json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})  # Unsampled.
        served.http.post("/v1/completions", json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        (span,) = server.wait_for(lambda: spans)
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("llm_request", TRACE, PARENT)
    values = {attribute.key: attribute.value for attribute in span.attributes}
    assert values["gen_ai.usage.completion_tokens"].int_value == 3
    duration = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert duration == pytest.approx(values["gen_ai.latency.e2e"].double_value)
    assert SECRET not in str(span)


@pytest.mark.parametrize("api_key", [None, "key"])
def test_only_pages_of_the_named_origins_may_call(llm, api_key):
    def call(origin):
        browser = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = httpx.options(f"{served.url}/tokenize", headers=browser | asking, trust_env=False)
        response = served.http.post("/tokenize", json={"prompt": "a"}, headers=browser)
        return preflight.status_code, response.status_code, response.headers.get("access-control-allow-origin")

    with server.thread(llm, api_key=api_key, allowed_origins=["https://a.test"]) as served:
        assert call("https://a.test") == (200, 200, "https://a.test")
        assert call("https://b.test") == (400, 200 if api_key else 403, None)


def test_only_the_metrics_become_public(llm):
    for is_public in (False, True):
        with server.thread(llm, api_key="key", public_metrics=is_public) as served:
            paths = ("/prometheus/metrics", "/metrics", "/v1/models")
            found = [httpx.get(served.url + path, trust_env=False).status_code for path in paths]
            assert found == [200 if is_public else 401, 401, 401]


def test_a_request_that_arrives_too_slowly_gets_408_and_a_slow_answer_does_not(llm):
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    post = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
    with server.thread(llm, read_seconds=0.5) as served, ThreadPoolExecutor(1) as threads:
        release = threading.Event()
        with server.steered(llm, lambda: lambda *_: release.wait() and None):
            answer = threads.submit(served.post, "/v1/completions", prompt="a", max_tokens=1)
            server.wait_for(lambda: served.server.service.num_open)
            address = ("127.0.0.1", httpx.URL(served.url).port)
            connections = {sent: socket.create_connection(address, 60) for sent in (b"", b"GET /", post, health + post)}
            try:
                for sent, connection in connections.items():
                    connection.sendall(sent)
                for sent, connection in connections.items():
                    with connection, connection.makefile("rb") as stream:
                        statuses = [line.split()[1] for line in stream if line.startswith(b"HTTP/")]
                    assert statuses == [b"200"] * sent.startswith(health) + [b"408"]
            finally:
                release.set()
            assert answer.result()["choices"]
        assert served.series("trtllm_request_error_total") == 2  # The two whose headers had come.
        assert 'http_code="408"' in served.http.get("/prometheus/metrics").text


def test_the_read_limit_ends_with_the_body_of_a_refused_request(llm):
    with server.thread(llm, read_seconds=600, api_key="key") as served:
        connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
        with closing(connection):
            connection.request("POST", "/tokenize", headers={"Content-Length": 2})
            assert connection.getresponse().status == 401
            (protocol,) = served.server.server_state.connections
            assert protocol._read_timer
            connection.send(b"{}")
            server.wait_for(lambda: protocol.timeout_keep_alive_task and not protocol._read_timer, 10)


def test_the_probes_answer_while_the_server_loads_and_drains(llm, monkeypatch):
    ports, servers, seen = [], [], []
    release = threading.Event()
    bind = run.bind

    def probe():
        responses = [httpx.get(f"http://127.0.0.1:{ports[1]}{path}", trust_env=False) for path in ("/live", "/ready")]
        seen.append((responses[0].text.strip(), *(response.status_code for response in responses)))

    def noting_bind(*arguments):
        sockets = bind(*arguments)
        ports.append(sockets[0].getsockname()[1])
        return sockets

    @contextmanager
    def make_llm():
        probe()
        yield llm

    monkeypatch.setattr(run, "bind", noting_bind)
    monkeypatch.setattr(run, "use_one_arena", lambda: None)
    monkeypatch.setattr(run, "run_to_end", lambda made, sockets: servers.append(made) or made.run(sockets))
    monkeypatch.setattr(llm.input_processor, "allow_paths", True)
    with ThreadPoolExecutor(2) as threads, server.steered(llm, lambda: lambda *_: release.wait() and None):
        threads.submit(run.serve, make_llm, ServerSettings(host="127.0.0.1", port=0, probe_port=0))
        try:
            server.wait_for(lambda: servers and servers[0].started)
            probe()
            url = f"http://127.0.0.1:{ports[0]}/v1/completions"
            answer = threads.submit(httpx.post, url, json={"prompt": "a", "max_tokens": 1}, trust_env=False, timeout=60)
            server.wait_for(lambda: servers[0].service.num_open)
            servers[0].drain(60)
            probe()
            with monkeypatch.context() as patch:
                patch.setattr(type(llm), "failure", RuntimeError("The engine has stopped."))
                probe()
        finally:
            release.set()
            servers[0].drain(60)
    assert answer.result().status_code == 200
    assert seen == [("loading", 200, 503), ("ready", 200, 200), ("draining", 200, 503), ("failed", 503, 503)]


@pytest.mark.heavy
def test_the_log_of_a_start_as_json(llm, checkpoint):
    command = [sys.executable, "-m", "autodeploy", "serve", checkpoint, "--port", 0, "--log_format", "json"]
    with jobs.running(*command) as job:
        job.line("Serving ")
    lines = [json.loads(line) for line in job.output.splitlines()[:-1]]
    assert {"Capturing the graph.", "Verifying the logits."} <= {line["message"] for line in lines}
    summary = {"device": "cpu", "mode": "graph", "weights": "float32", "max_seq_len": llm.report.max_seq_len}
    assert lines[-1].items() >= summary.items()


@pytest.mark.heavy
def test_a_terminal_shows_the_stage_that_runs(llm, checkpoint):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [sys.executable, "-m", "autodeploy", "generate", checkpoint, "a", "--max-tokens", "1"]
    shown = b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs) as process, suppress(OSError):
        os.close(theirs)
        while part := os.read(ours, 4096):
            shown += part
    assert process.wait() == 0
    assert b"\rCapturing the graph [00:00]" in shown
    assert b"Loading the weights [" in shown

"""Starts a real server on a free port of loopback: as the command, or cheaply around an LLM of this process."""

import json
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from autodeploy.serve.run import Server, bind
from autodeploy.serve.settings import ServerSettings
from tests.support import jobs, tiny


class Served:
    """A running server, with the clients `http` and `openai`. A process also has `job`, and a thread `server`."""

    def __init__(self, url, api_key=None, job=None, server=None):
        self.url = url
        self.job = job
        self.server = server
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False)
        self.client_options = {"base_url": f"{url}/v1", "api_key": api_key or "none", "max_retries": 0}
        self.openai = openai.OpenAI(**self.client_options)

    def post(self, path, status=200, **body):
        """The reply's JSON. An error must have both shapes."""
        response = self.http.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})
        assert response.status_code == status, response.text
        return response.json() if status == 200 else checked_error(response.json(), status)

    def stream(self, path, **body):
        """The chunks of a streamed reply."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        return events(response.text.splitlines())

    def samples(self):
        """All samples of the Prometheus page."""
        families = text_string_to_metric_families(self.http.get("/prometheus/metrics").text)
        return [sample for family in families for sample in family.samples]

    def series(self, name):
        """The value of the Prometheus series with this name."""
        (value,) = [sample.value for sample in self.samples() if sample.name == name]
        return value

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.openai.close()


def checked_error(body, status):
    assert (body["object"], body["code"]) == ("error", status)
    assert body["error"].keys() == {"message", "type", "param", "code"}
    assert (body["error"]["message"], body["error"]["param"]) == (body["message"], body["param"])
    return body


def events(lines):
    *chunks, last = [line.removeprefix("data: ") for line in lines if line]
    assert last == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]


@contextmanager
def process(model, *flags, start=(sys.executable,), api_key=None, **variables):
    """Runs `autodeploy serve` in a process of its own. `start` may be a `jobs.launcher`."""
    quiet = ["--log_level", "warning"]  # Nobody reads the job's pipe meanwhile, and a full one would stop the server.
    flags = [*quiet, *flags]
    if api_key:
        flags += ["--api-key", api_key]
    with jobs.running(*start, "-m", "autodeploy", "serve", model, "--port", 0, *flags, **variables) as job:
        url = job.line("Serving ").rpartition(" at ")[2]
        with Served(url, api_key, job=job) as served:
            yield served


@contextmanager
def thread(llm, **settings):
    """Serves an LLM from a thread of this process. The keywords are those of `ServerSettings`."""
    server = Server(llm, ServerSettings(**settings))
    sockets = bind("127.0.0.1", 0)
    url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"
    runner = threading.Thread(target=server.run, args=(sockets,), daemon=True)
    runner.start()
    try:
        wait_for(lambda: server.started or not runner.is_alive())
        with Served(url, settings.get("api_key"), server=server) as served:
            yield served
    finally:
        server.should_exit = server.force_exit = True
        runner.join()
        llm.input_processor.allow_paths = True


@contextmanager
def steered(llm, make_processor):
    """Gives each request that reaches `llm` a new logits processor."""
    generate_async = llm.generate_async

    def with_processor(prompt, params, **options):
        params.logits_processor = make_processor()
        return generate_async(prompt, params, **options)

    llm.generate_async = with_processor
    try:
        yield
    finally:
        del llm.generate_async


def saying(llm, text):
    """Makes the model answer each request with this text."""
    tokens = [*llm.tokenizer.encode(text, add_special_tokens=False), llm.tokenizer.eos_token_id]
    return steered(llm, lambda: tiny.script(tokens))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)
    return value


def failing_in_mid_stream(llm, seen):
    """Steers each answer so that it fails with "broken" after some tokens, once the client has put one in `seen`."""

    def failing():
        say = tiny.script(llm.tokenizer.encode("abc" * 9, add_special_tokens=False))
        steps = []

        def step(*arguments):
            steps.append(say(*arguments))
            if len(steps) > 8:
                wait_for(lambda: seen)
                raise RuntimeError("broken")

        return step

    return steered(llm, failing)

"""Starts a real server on a free port of loopback: as the command, or cheaply around an LLM of this process."""

import sys
import threading
import time
from contextlib import contextmanager

import httpx
import jobs
import openai
import tiny

from autodeploy.serve.run import Server, bind
from autodeploy.serve.settings import ServerSettings


class Served:
    """`http` and `openai` are clients. A process also has `job`, and a thread `server`."""

    def __init__(self, url, api_key=None, job=None, server=None):
        self.url, self.job, self.server = url, job, server
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False)
        self.client_options = {"base_url": f"{url}/v1", "api_key": api_key or "none", "max_retries": 0}
        self.openai = openai.OpenAI(**self.client_options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.openai.close()


@contextmanager
def process(model, *flags, start=(sys.executable,), api_key=None, **variables):
    """`autodeploy serve`. `start` may be a `jobs.launcher`."""
    flags = [*flags, *(["--api-key", api_key] if api_key else [])]
    with jobs.running(*start, "-m", "autodeploy", "serve", model, "--port", 0, *flags, **variables) as job:
        url = job.line("Serving ").rpartition(" at ")[2]
        with Served(url, api_key, job=job) as served:
            yield served


@contextmanager
def thread(llm, **settings):
    """The keywords are those of `ServerSettings`."""
    server, sockets = Server(llm, ServerSettings(**settings)), bind("127.0.0.1", 0)
    url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"
    (runner := threading.Thread(target=server.run, args=(sockets,), daemon=True)).start()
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

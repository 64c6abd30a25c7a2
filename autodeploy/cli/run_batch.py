"""`autodeploy run-batch`: answers a file in OpenAI's batch format.

Each request goes through the server's own application, in this process and with no socket.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import httpx

import autodeploy
from autodeploy.cli import options, serve, serve_flags
from autodeploy.cli.batch import runner
from autodeploy.cli.batch.rows import Record, Row
from autodeploy.cli.batch.task import Entry, Task, Usage
from autodeploy.config.llm_args import LlmArgs
from autodeploy.errors import OptionError, RequestError

_URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    *("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score", "/v1/classify", "/classify"),
)
_KEYS = ("custom_id", "method", "url", "body")


def run(args: argparse.Namespace) -> int:
    """Writes the reply to each request that the output does not hold yet. It returns 1 if any has failed."""
    return runner.run(args, RequestTask(args))


class RequestTask(Task):
    """Answers rows that each hold an HTTP request."""

    def __init__(self, args: argparse.Namespace) -> None:
        stated: dict[str, Any] = {"reasoning_parser": LlmArgs(**options.engine_options(args)).reasoning_parser}
        stated |= options.given(args, serve_flags.REQUEST_SETTINGS)
        stated["max_queued_requests"] = sys.maxsize  # The runner decides how many wait.
        self._server_settings = serve.checked_settings(args, stated)
        self.settings = asdict(self._server_settings)
        self.adapters = [path for _, path in self._server_settings.lora]

    def entry(self, row: Row) -> Entry:
        value = row.value if isinstance(row.value, dict) else {}
        entry = Entry({"id": f"batch_req_{row.number}", "custom_id": value.get("custom_id")}, problem=row.problem)
        if entry.problem:
            return entry
        try:
            entry.request = _checked_request(value)
        except OptionError as error:
            entry.problem = str(error)
        return entry

    def explain(self, columns: Collection[str]) -> list[str]:
        return []

    @contextmanager
    def running(self, llm: "autodeploy.LLM") -> Iterator[None]:
        from autodeploy.serve.app import create_app  # It takes seconds, and a bad file should show at once.

        self._llm = llm
        self._transport = httpx.ASGITransport(create_app(llm, self._server_settings))
        with asyncio.Runner() as events:  # At its end, it cancels the requests that are left.
            self._loop = events.get_loop()
            yield

    def start(self, request: tuple[str, dict[str, Any]]) -> "asyncio.Task[tuple[int, Any]]":
        return self._loop.create_task(self._post(*request))

    async def _post(self, url: str, body: dict[str, Any]) -> tuple[int, Any]:
        headers = {"Content-Type": "application/json"}
        request = httpx.Request("POST", f"http://localhost{url}", headers=headers, content=json.dumps(body))
        response = await self._transport.handle_async_request(request)
        return response.status_code, json.loads(await response.aread())

    def finish(self, handle: "asyncio.Task[tuple[int, Any]]") -> tuple[Record, Usage]:
        status, body = handle.result() if handle.done() else self._loop.run_until_complete(handle)
        response = {"status_code": status, "request_id": body.get("id", ""), "body": body}
        if status == httpx.codes.OK:
            return {"response": response, "error": None}, _usage(body)
        error = body["error"]
        if self._llm.failure:
            raise RequestError(error["message"])
        summary = {"code": error.get("code") or error["type"], "message": error["message"]}
        return {"response": response, "error": summary}, Usage()

    def failure(self, message: str) -> Record:
        return {"response": None, "error": {"code": "invalid_request", "message": message}}


def _checked_request(row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the URL and the body of a row. Raises `OptionError` if it is no request that a batch can hold."""
    if not isinstance(row.get("custom_id"), str) or not isinstance(row.get("body"), dict):
        raise OptionError(
            "a request needs a text as custom_id, a url, and an object as body. For a file of prompts, use autodeploy"
            " generate."
        )
    unknown = [key for key in row if key not in _KEYS]
    if unknown:
        raise OptionError(f"a request has no key {unknown[0]!r:.80}. Put options in its body.")
    if row.get("method", "POST") != "POST":
        raise OptionError(f"the method must be 'POST', not {row['method']!r:.80}.")
    url, body = row.get("url"), row["body"]
    if url not in _URLS:
        raise OptionError(f"the url must be one of {', '.join(_URLS)}, and not {url!r:.80}.")
    if body.get("stream"):
        raise OptionError("a request in a batch cannot stream. Leave stream out.")
    if url == "/v1/responses":
        body = body | {"store": False}  # Nobody could read it again.
    return url, body


def _usage(body: dict[str, Any]) -> Usage:
    """Reads a reply of any of the routes."""
    usage = body.get("usage") or {}
    input_tokens = usage.get("input_tokens", usage.get("total_tokens", 0)) + usage.get("cache_read_input_tokens", 0)
    endings = [body.get("status"), body.get("stop_reason")]
    endings += [choice["finish_reason"] for choice in body.get("choices", ())]
    return Usage(
        usage.get("prompt_tokens", input_tokens),
        usage.get("completion_tokens", usage.get("output_tokens", 0)),
        is_cut=not {"length", "incomplete", "max_tokens", "model_context_window_exceeded"}.isdisjoint(endings),
    )

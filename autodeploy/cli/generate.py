"""`autodeploy generate`: completes prompts from the command line or from a file."""

import argparse
import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any

from tqdm import tqdm

import autodeploy
from autodeploy.cli import options, terminal
from autodeploy.cli.prompt_file import Entry, entries_of
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import OptionError, RequestError
from autodeploy.llmapi.result import RequestOutput

Started = RequestOutput | RequestError  # A running request, or the reason why it did not start.


def run(args: argparse.Namespace) -> int:
    """Streams each answer, or with --input or --output writes JSON Lines. It returns 1 if any prompt has failed."""
    if bool(args.prompts) == bool(args.input):
        raise OptionError("Give prompts on the command line, or a file of them with --input, but not both.")
    params = options.sampling_params(args)
    images = options.image_parts(args)
    entries = entries_of(args.prompts, args.input)
    if args.chat or images:
        prompts = [_as_chat(entry, images) for entry in entries]
    else:
        prompts = [entry.prompt for entry in entries]
    if args.output not in (None, "-"):
        _check_output(args.output, args.input)

    streaming = not (args.input or args.output)
    with autodeploy.LLM(**options.engine_options(args)) as llm:
        results = _start(llm, prompts, params, lora_request=options.lora_request(args, llm), streaming=streaming)
        if streaming:
            num_failed = sum(not _show(result) for result in results)
        else:
            num_failed = _write_all(args.output, entries, results)
    if num_failed and not streaming:
        message = f'{num_failed} of {len(entries)} prompts failed; their lines have an "error".'
        print(f"autodeploy: {message}", file=sys.stderr)
    return 1 if num_failed else 0


def _check_output(output: str, source: str | None) -> None:
    """Checks that the output file can be written, before the model loads and without touching what the file holds."""
    exists = os.path.exists(output)
    if exists and source not in (None, "-") and os.path.samefile(output, str(source)):
        raise OptionError(f"--output would overwrite the prompts in {source!r}. Name another file.")
    folder = os.path.dirname(output) or "."
    is_writable = os.access(output if exists else folder, os.W_OK)
    if os.path.isdir(output) or not is_writable:
        raise OptionError(f"Cannot write {output!r}. Name a file in an existing, writable folder.")


def _as_chat(entry: Entry, images: list[dict[str, Any]]) -> Any:
    """Makes a user's message of a text. Any other prompt stays as it is."""
    text = entry.unwrapped()
    if isinstance(text, str):
        return {"messages": [options.user_message(text, images)]}
    if images:
        raise OptionError(
            f"--image goes with texts, not with {entry.prompt!r:.60}. Put the image in that prompt itself."
        )
    return entry.prompt


def _start(llm: "autodeploy.LLM", prompts: list[Any], params: SamplingParams, **arguments: Any) -> Iterator[Started]:
    """Yields the requests in order, and keeps enough of them running ahead of the reader to fill the batch."""
    limit = llm.args.max_batch_size or 1
    # A request holds its pixels until it runs, which can be tens of megabytes. Without images, more can wait.
    if not getattr(llm.input_processor, "processor", None):
        limit *= 16
    ahead: deque[Started] = deque()
    for prompt in prompts:
        try:
            ahead.append(llm.generate_async(prompt, params, **arguments))
        except RequestError as error:
            ahead.append(error)
        if len(ahead) > limit:
            yield ahead.popleft()
    yield from ahead


def _show(result: Started) -> bool:
    """Prints an answer as it comes, or its error. It returns whether the request has succeeded."""
    try:
        if isinstance(result, RequestError):
            raise result
        terminal.stream(result)
    except RequestError as error:
        print(f"autodeploy: error: {error}", file=sys.stderr)
        return False
    return True


def _write_all(output: str | None, entries: list[Entry], results: Iterator[Started]) -> int:
    """Writes the results to a file or to standard output, and returns how many have failed."""

    def write_to(file: IO[bytes], entries: Iterable[Entry]) -> int:
        return sum(not _write(file, entry, result) for entry, result in zip(entries, results, strict=True))

    if output is None or output == "-":
        return write_to(sys.stdout.buffer, entries)
    with open(output, "wb") as file:
        return write_to(file, tqdm(entries, unit="prompt", disable=None))  # With None, only a terminal gets the bar.


def _write(file: IO[bytes], entry: Entry, result: Started) -> bool:
    """Writes one result as a line of JSON, and returns whether the request has succeeded.

    The line is flushed at once, so that an interrupted run keeps what it has finished.
    """
    record = entry.labels | {"prompt": entry.prompt}
    try:
        if isinstance(result, RequestError):
            raise result
        output = result.result().outputs[0]
        record |= {"text": output.text, "finish_reason": output.finish_reason}
        record |= {"prompt_tokens": len(result.prompt_token_ids), "completion_tokens": output.length}
    except RequestError as error:
        record["error"] = str(error)
    file.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    file.flush()
    return "error" not in record

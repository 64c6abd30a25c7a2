"""autodeploy generate"""

import argparse
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO, Any

from tqdm import tqdm

import autodeploy
from autodeploy.cli import options, terminal
from autodeploy.cli.prompt_file import Entry, read_prompts
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import OptionError, RequestError
from autodeploy.llmapi.result import RequestOutput

Started = RequestOutput | RequestError


def run(args: argparse.Namespace) -> int:
    if bool(args.prompts) == bool(args.input):
        raise OptionError("Give prompts on the command line, or a file of them with --input, but not both.")
    params = options.sampling_params(args)
    images = options.image_parts(args)
    entries = read_prompts(args.input) if args.input else [Entry(prompt, {}) for prompt in args.prompts]
    prompts = [_as_chat(entry.prompt, images) if args.chat or images else entry.prompt for entry in entries]
    to_file = args.output not in (None, "-")
    if to_file:
        _check_output(args.output, args.input)
    with autodeploy.LLM(**options.engine_options(args)) as llm:
        streaming = not (args.input or args.output)
        results = _start(llm, prompts, params, lora_request=options.lora_request(args, llm), streaming=streaming)
        if streaming:
            failures = sum(not _show(result) for result in results)
        else:
            with open(args.output, "wb") if to_file else nullcontext(sys.stdout.buffer) as file:
                progress = tqdm(entries, unit="prompt", disable=None if to_file else True)
                failures = sum(not _write(file, entry, result) for entry, result in zip(progress, results, strict=True))
    if failures and not streaming:
        print(f'autodeploy: {failures} of {len(entries)} prompts failed; their lines have an "error".', file=sys.stderr)
    return 1 if failures else 0


def _check_output(output: str, source: str | None) -> None:
    """Before the model loads, and without touching what the file holds."""
    if source not in (None, "-") and os.path.exists(output) and os.path.samefile(output, str(source)):
        raise OptionError(f"--output would overwrite the prompts in {source!r}. Name another file.")
    if os.path.isdir(output) or not os.access(
        output if os.path.exists(output) else os.path.dirname(output) or ".", os.W_OK
    ):
        raise OptionError(f"Cannot write {output!r}. Name a file in an existing, writable folder.")


def _as_chat(prompt: Any, images: list[dict[str, Any]]) -> Any:
    text = prompt["prompt"] if isinstance(prompt, dict) and prompt.keys() == {"prompt"} else prompt
    if isinstance(text, str):
        return {"messages": [options.user_message(text, images)]}
    if images:
        raise OptionError(f"--image goes with texts, not with {prompt!r:.60}. Put the image in that prompt itself.")
    return prompt


def _start(llm: "autodeploy.LLM", prompts: list[Any], params: SamplingParams, **manner: Any) -> Iterator[Started]:
    """In order, with enough requests running ahead of the reader to keep the batch full."""
    ahead: deque[Started] = deque()
    # A request holds its pixels until it runs, which can be tens of megabytes.
    limit = (llm.args.max_batch_size or 1) * (1 if getattr(llm.input_processor, "processor", None) else 16)
    for prompt in prompts:
        try:
            ahead.append(llm.generate_async(prompt, params, **manner))
        except RequestError as error:
            ahead.append(error)
        if len(ahead) > limit:
            yield ahead.popleft()
    yield from ahead


def _show(result: Started) -> bool:
    try:
        if isinstance(result, RequestError):
            raise result
        terminal.stream(result)
    except RequestError as error:
        print(f"autodeploy: error: {error}", file=sys.stderr)
        return False
    return True


def _write(file: IO[bytes], entry: Entry, result: Started) -> bool:
    """One line, flushed at once, so that an interrupted run keeps what it has finished."""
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

"""`autodeploy generate`: completes prompts from the command line or from a file."""

import argparse
import hashlib
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import autodeploy
from autodeploy.cli import batch_job, options, terminal
from autodeploy.cli.batch_output import Record, open_output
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
    if args.input or args.output:
        return _run_batch(args, entries, prompts, params, images)
    with autodeploy.LLM(**options.engine_options(args)) as llm:
        results = _start(llm, prompts, params, lora_request=options.lora_request(args, llm), streaming=True)
        num_failed = sum(not _show(result) for result in results)
    return 1 if num_failed else 0


def _run_batch(
    args: argparse.Namespace,
    entries: list[Entry],
    prompts: list[Any],
    params: SamplingParams,
    images: list[dict[str, Any]],
) -> int:
    """Writes a line of JSON for each prompt that the output does not hold yet, and returns the exit status."""
    heads = [entry.labels | {"prompt": entry.prompt} for entry in entries]
    image_digests = [hashlib.sha256(part["image"].tobytes()).hexdigest() for part in images]
    settings = options.sampling_settings(args) | {"chat": args.chat, "images": image_digests}
    job = batch_job.describe(args, heads, settings)
    with (
        open_output(args.output, args.input, job, heads, args.overwrite) as output,
        autodeploy.LLM(**options.engine_options(args)) as llm,
    ):
        lora = options.lora_request(args, llm)
        output.start(batch_job.with_revision(job, llm))
        results = _start(llm, prompts[output.num_done :], params, lora_request=lora)
        pairs = zip(heads[output.num_done :], results, strict=True)
        output.write_all(head | _outcome(llm, result) for head, result in pairs)
    if not output.num_failed:
        return 0
    message = f'{output.num_failed} of {len(entries)} prompts failed; their lines have an "error".'
    print(f"autodeploy: {message}", file=sys.stderr)
    return 1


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


def _outcome(llm: "autodeploy.LLM", result: Started) -> Record:
    """Waits for a request, and returns the fields of its answer, or its error."""
    try:
        if isinstance(result, RequestError):
            raise result
        output = result.result().outputs[0]
    except RequestError as error:
        return batch_job.failure(llm, error)
    counts = {"prompt_tokens": len(result.prompt_token_ids), "completion_tokens": output.length}
    return {"text": output.text, "finish_reason": output.finish_reason} | counts

"""`autodeploy embed`: writes the embedding of each text."""

import argparse
from collections.abc import Iterator
from typing import Any

import autodeploy
from autodeploy.cli import batch_job, options
from autodeploy.cli.batch_output import Record, open_output
from autodeploy.cli.prompt_file import entries_of
from autodeploy.errors import OptionError, RequestError

_BATCH_SIZE = 256


def run(args: argparse.Namespace) -> int:
    """Writes a line of JSON for each text that the output does not hold yet. It returns 1 if any has failed."""
    if bool(args.prompts) == bool(args.input):
        raise OptionError("Give texts on the command line, or a file of them with --input, but not both.")
    heads = [entry.labels | {"text": entry.unwrapped()} for entry in entries_of(args.prompts, args.input)]
    settings = options.given(args, options.EMBEDDING)
    job = batch_job.describe(args, heads, settings)
    with (
        open_output(args.output, args.input, job, heads, args.overwrite) as output,
        autodeploy.LLM(**options.engine_options(args)) as llm,
    ):
        lora = options.lora_request(args, llm)
        output.start(batch_job.with_revision(job, llm))
        output.write_all(_embed(llm, heads[output.num_done :], lora_request=lora, **settings))
    return 1 if output.num_failed else 0


def _embed(llm: "autodeploy.LLM", heads: list[Record], **arguments: Any) -> Iterator[Record]:
    """Yields each record with the embedding of its text, or with its error."""
    for start in range(0, len(heads), _BATCH_SIZE):
        batch = heads[start : start + _BATCH_SIZE]
        vectors = llm.embed([head["text"] for head in batch], return_errors=True, **arguments)
        for head, vector in zip(batch, vectors, strict=True):
            if isinstance(vector, RequestError):
                yield head | batch_job.failure(llm, vector)
            else:
                yield head | {"embedding": vector.tolist()}

"""Runs a batch: checks all its rows, loads the model, and writes the result of each row in order."""

import argparse
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import autodeploy
from autodeploy.cli import options
from autodeploy.cli.batch import job, tables
from autodeploy.cli.batch.input_file import open_input
from autodeploy.cli.batch.output import open_output
from autodeploy.cli.batch.progress import Progress, say
from autodeploy.cli.batch.rows import Record, Row
from autodeploy.cli.batch.task import Entry, Task, Usage
from autodeploy.errors import OptionError, RequestError

MAX_COLUMNS = 16_384  # Of a table that is written, as in a spreadsheet.
_BATCHES_AHEAD = 16  # So a long answer does not hold up the rows behind it.


def run(args: argparse.Namespace, task: Task) -> int:
    """Writes the result of each row that the output does not hold yet. It returns 1 if any row has failed."""
    with ExitStack() as stack:
        rows: Iterable[Row]
        if args.input:
            rows = stack.enter_context(open_input(args.input, task.prompt_column, task.known_columns))
        else:
            rows = [Row(None, prompt) for prompt in args.prompts]
        survey = _survey(rows, task)
        _report(args.input, survey, task)
        description = job.describe(args, survey.digest, task)
        heads = (task.entry(row).head for row in rows)
        export = tables.exporter(args.output, list(survey.columns), task.result_columns, rows)
        if export and len(survey.columns) > MAX_COLUMNS:
            raise OptionError(f"The rows have over {MAX_COLUMNS:,} different keys, too many for a table. Write .jsonl.")
        output = stack.enter_context(open_output(args.output, args.input, description, heads, args.overwrite, export))
        heads.close()

        llm = stack.enter_context(autodeploy.LLM(**options.engine_options(args)))
        stack.enter_context(task.running(llm))
        output.start(job.with_revision(description, llm))
        entries = map(task.entry, islice(rows, output.num_done, None))
        shows_results = args.output in (None, "-") and sys.stdout.isatty()
        with Progress(survey.num_rows, output.num_done, is_shown=not shows_results) as progress:
            output.write_all(_records(llm, task, entries, progress))
        if survey.num_rows > 1:
            say(progress.summary())
    if not output.num_failed:
        return 0
    say(f'{output.num_failed:,} of {survey.num_rows:,} prompts failed; their lines have an "error".')
    return 1


@dataclass
class _Survey:
    """What a first reading of the input has found."""

    digest: str = ""
    num_rows: int = 0
    num_bad: int = 0
    first_problem: str = ""
    columns: dict[str, None] = field(default_factory=dict)  # Of the records' heads, in the order in which they come.


def _survey(rows: Iterable[Row], task: Task) -> _Survey:
    survey = _Survey()

    def counted() -> Iterator[Any]:
        for row in rows:
            entry = task.entry(row)
            survey.num_rows += 1
            if entry.problem:
                survey.num_bad += 1
                survey.first_problem = survey.first_problem or f"line {row.number}: {entry.problem}"
            if len(survey.columns) <= MAX_COLUMNS:
                survey.columns |= dict.fromkeys(entry.head)
            yield [entry.head, row.value]

    survey.digest = job.digest(counted())
    return survey


def _report(name: str | None, survey: _Survey, task: Task) -> None:
    """Tells of bad rows and of the columns, while the user is still looking. Raises `OptionError` if no row can run."""
    if not survey.num_rows:
        raise OptionError(f"{name!r} holds no prompt.")
    if survey.num_bad == survey.num_rows:
        raise OptionError(f"No row can run. {name!r}, {survey.first_problem}")
    for note in task.explain(survey.columns):
        say(note)
    if survey.num_bad:
        counts = f"{survey.num_bad:,} of {survey.num_rows:,} rows cannot run, and get an error."
        say(f"{counts} The first is {name!r}, {survey.first_problem}")


def _records(llm: "autodeploy.LLM", task: Task, entries: Iterable[Entry], progress: Progress) -> Iterator[Record]:
    for entry, handle in started(llm, task, entries):
        try:
            if isinstance(handle, RequestError):
                raise handle
            result, usage = task.finish(handle)
        except RequestError as error:
            if llm.failure:  # That is no result, and the next run does this row again.
                raise
            result, usage = task.failure(str(error)), Usage()
        yield entry.head | result
        progress.add(usage)


def started(llm: "autodeploy.LLM", task: Task, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Any]]:
    """Yields each entry with its handle, or with its `RequestError`. Enough run ahead to fill the batch."""
    limit = (llm.args.max_batch_size or 1) * llm.args.data_parallel_size
    # A request holds its pixels until it runs, which can be tens of megabytes. Without images, more can wait.
    if not getattr(llm.input_processor, "processor", None):
        limit *= _BATCHES_AHEAD
    ahead: deque[tuple[Entry, Any]] = deque()
    for entry in entries:
        ahead.append((entry, _start(task, entry)))
        if len(ahead) > limit:
            yield ahead.popleft()
    yield from ahead


def _start(task: Task, entry: Entry) -> Any:
    if entry.problem:
        return RequestError(f"This row cannot run: {entry.problem}")
    try:
        return task.start(entry.request)
    except RequestError as error:
        return error

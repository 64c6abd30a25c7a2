"""Splits a row into its prompt, its options and the columns that pass through."""

import argparse
import difflib
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from autodeploy.cli.batch.row_options import Converter, options_of
from autodeploy.cli.batch.rows import Record, Row, plain_name, renamed
from autodeploy.cli.batch.task import Entry, Task
from autodeploy.errors import OptionError
from autodeploy.inputs.processor import PROMPT_KEYS

_CONTENT_KEYS = ("prompt", "prompt_token_ids", "messages")
_MISSPELT = 0.85  # So similar a name may be a slip. It may also be data: speed is that close to seed.
_MAX_LISTED = 30  # Columns.


class PromptTask(Task):
    """A task whose rows each have one prompt.

    Attributes:
        prompt_field: The field of a record that repeats the prompt, unless --prompt-column names its column.
        converters: For each option that a row may set, what reads its value.
        refused: The names of options that a row may not set, each with what to do instead.
    """

    prompt_field = "prompt"
    converters: Mapping[str, Converter]
    refused: Mapping[str, str] = {}

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.adapters = [args.lora]
        self.prompt_column = args.prompt_column or "prompt"
        self.known_columns = {*self.converters, *self.refused}
        self._spellings = {_letters(name): name for name in self.known_columns}
        if args.prompt_column and not args.input:
            raise OptionError("--prompt-column names a column of --input. Leave it out, or give a file.")

    @abstractmethod
    def request(self, prompt: Any, options: dict[str, Any]) -> Any:
        """Returns what `start` takes. Raises `OptionError` if the row's options are not valid."""

    def shown(self, prompt: Any) -> Any:
        """Returns the prompt as its record repeats it."""
        return unwrapped(prompt)

    def entry(self, row: Row) -> Entry:
        prompt, columns = self._split(row)
        head = {} if row.number is None else {"line": row.number}
        entry = Entry(head | self._repeated(prompt, columns), problem=row.problem)
        if entry.problem:
            return entry
        try:
            self._check(row, prompt, columns)
            others = {name: value for name, value in columns.items() if name != self.prompt_column}
            entry.request = self.request(prompt, options_of(others, self.converters))
        except OptionError as error:
            entry.problem = str(error).replace("SamplingParams.", "")
        return entry

    def _has_one_cell(self, row: Row) -> bool:
        return row.is_table_row or bool(self.args.prompt_column)

    def _split(self, row: Row) -> tuple[Any, Record]:
        """Returns the prompt, and the columns. Among those, the prompt has the place of its own column or the last."""
        if not isinstance(row.value, dict):
            return row.value, {self.prompt_column: row.value}
        if self._has_one_cell(row):
            return row.value.get(self.prompt_column), row.value
        prompt = {key: value for key, value in row.value.items() if key in PROMPT_KEYS}
        others = {key: value for key, value in row.value.items() if key not in PROMPT_KEYS}
        return prompt, others | {"prompt": prompt}

    def _repeated(self, prompt: Any, columns: Record) -> Record:
        taken = {"line", *self.result_columns}
        if self.prompt_column != "prompt":
            return renamed(columns, taken)
        columns = renamed(columns, (taken | {self.prompt_field}) - {"prompt"})
        return dict(
            (self.prompt_field, self.shown(prompt)) if name == "prompt" else (name, value)
            for name, value in columns.items()
        )

    def _check(self, row: Row, prompt: Any, columns: Record) -> None:
        if not isinstance(row.value, dict):
            if self.args.prompt_column:
                raise OptionError(f"there is no column {self.prompt_column!r}, which --prompt-column names.")
            return
        if "custom_id" in columns and "body" in columns and not (prompt and self._has_one_cell(row)):
            raise OptionError("this is a request in OpenAI's batch format. Run the file with autodeploy run-batch.")
        has_prompt = any(key in row.value for key in _CONTENT_KEYS)
        if self._has_one_cell(row):
            has_prompt = self.prompt_column in row.value
        if not has_prompt:
            raise OptionError(
                f"there is no {self.prompt_column!r} among {list(row.value)!r:.200}. Name the prompts' column with"
                " --prompt-column."
            )
        if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
            raise OptionError("the prompt is empty. Fill it in, or remove the row.")
        for name, value in columns.items():
            if name != self.prompt_column and name not in self.converters and value not in (None, ""):
                self._check_is_no_option(name)

    def _check_is_no_option(self, name: str) -> None:
        """Refuses a column that names an option which a row cannot set, or any option in another spelling."""
        option = self._spellings.get(_letters(name))
        if option:
            fix = self.refused.get(option, f"Use {option}.")
            raise OptionError(f"a row cannot set {name!r:.80}. {fix} If it is no option, rename it.")

    def explain(self, columns: Collection[str]) -> list[str]:
        used = ("line", "id", self.prompt_column, *renamed({self.prompt_column: None}, self.result_columns))
        if self.prompt_column == "prompt":
            used += (self.prompt_field,)
        columns = [name for name in columns if name not in used]
        options = [name for name in columns if name in self.converters]
        others = [name for name in columns if name not in self.known_columns]
        notes = []
        if options:
            notes.append(f"These columns set options: {', '.join(options)}.")
        if others:
            listed = [f"{name!r:.80}" for name in others[:_MAX_LISTED]]
            if len(others) > _MAX_LISTED:
                listed.append(f"and {len(others) - _MAX_LISTED:,} more")
            notes.append(f"These columns only pass through: {', '.join(listed)}.")
        for name in others:
            meant = difflib.get_close_matches(plain_name(name[:80]), [*self.converters, *PROMPT_KEYS], 1, _MISSPELT)
            if meant and meant[0] != name:
                notes.append(f"The column {name!r:.80} has no effect. Did you mean {meant[0]!r}?")
        return notes


@lru_cache(1024)
def _letters(name: str) -> str:
    """Returns what all spellings of a name share, such as max_tokens, Max-Tokens and maxTokens."""
    return re.sub(r"[\s_-]", "", name.lower())


def unwrapped(prompt: Any) -> Any:
    """Returns the value of a prompt that is just `{"prompt": value}`, and any other prompt as it is."""
    if isinstance(prompt, dict) and [key for key, value in prompt.items() if value is not None] == ["prompt"]:
        return prompt["prompt"]
    return prompt

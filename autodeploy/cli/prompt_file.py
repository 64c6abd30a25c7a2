"""Reads a file of prompts: lines of text, JSON Lines, a JSON array, or a table."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.cli import prompt_table
from autodeploy.cli.text_file import read_text
from autodeploy.errors import OptionError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_DELIMITERS = {".csv": ",", ".tsv": "\t"}  # By suffix, for a table whose header does not show its own.
_JSON_START = re.compile(r'\s*(\{|\[[\s\[]*\{?)\s*"')  # An object, or an array of objects or of texts.


@dataclass
class Entry:
    """One prompt, with what identifies it in the output."""

    prompt: Any
    labels: dict[str, Any]  # Copied to the result: the number of its line or array item, and its "id" if it has one.

    def unwrapped(self) -> Any:
        """Returns the text of a prompt that is just `{"prompt": text}`, and any other prompt as it is."""
        if isinstance(self.prompt, dict) and self.prompt.keys() == {"prompt"}:
            return self.prompt["prompt"]
        return self.prompt


def entries_of(prompts: list[str], file_name: str | None) -> list[Entry]:
    """Returns the prompts of the file if one is named, and otherwise those of the command line."""
    if file_name:
        return read_prompts(file_name)
    return [Entry(prompt, {}) for prompt in prompts]


def read_prompts(name: str) -> list[Entry]:
    """Reads a prompt file. Its suffix says which form it has, or else its start does. Blank lines are skipped.

    Args:
        name: The file's path, or - for standard input.

    Returns:
        An entry for each prompt.

    Raises:
        OptionError: If the file has no prompt, is not text, or breaks the rules of its form.
        OSError: If it cannot be opened.
    """
    entries = _parse(name, read_text(name))
    if not entries:
        raise OptionError(f"{name!r} holds no prompt.")
    return entries


def _parse(name: str, text: str) -> list[Entry]:
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        return []
    suffix = Path(name).suffix.lower()
    if suffix in _JSON_SUFFIXES or (suffix not in (".txt", *_TABLE_DELIMITERS) and _JSON_START.match(text)):
        return [_json_entry(number, value) for number, value in _json_values(name, text, lines).items()]

    first_line = next(iter(lines.values()))
    # Spreadsheets give a table with tabs the suffix .txt.
    delimiter = prompt_table.find_delimiter(first_line, "\t" if suffix == ".txt" else prompt_table.DELIMITERS)
    delimiter = delimiter or _TABLE_DELIMITERS.get(suffix)
    if delimiter:
        rows = prompt_table.read_rows(name, text, delimiter)
        return [Entry(row.pop("prompt"), {"line": number} | row) for number, row in rows]
    return [Entry(line, {"line": number}) for number, line in lines.items()]


def _json_values(name: str, text: str, lines: dict[int, str]) -> dict[int, Any]:
    """Returns the value of each line by its number, or for a file that is one array, its items by theirs."""
    first_number, first_line = next(iter(lines.items()))
    if len(lines) > 1 and not _opens_document(first_line):
        return {number: _load_json(name, line, number) for number, line in lines.items()}
    value = _load_json(name, text, 1)
    is_token_ids = isinstance(value, list) and set(map(type, value)) == {int}
    if isinstance(value, list) and not is_token_ids:
        return dict(enumerate(value, 1))
    return {first_number: value}


def _opens_document(line: str) -> bool:
    """Returns whether a line starts a JSON value that goes on in the next lines."""
    if line.strip() == "{":
        return True
    if not line.lstrip().startswith("["):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def _load_json(name: str, text: str, number: int) -> Any:
    """Parses a part of the file, which starts on the line with that number."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error)
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg} at column {error.colno}"
            number += error.lineno - 1
        raise OptionError(
            f"{name!r}, line {number}: {reason}. The file must be one JSON array, or have one JSON value on each line."
        ) from None


def _json_entry(number: int, prompt: Any) -> Entry:
    labels = {"line": number}
    if isinstance(prompt, dict) and "id" in prompt:
        labels["id"] = prompt.pop("id")
    return Entry(prompt, labels)

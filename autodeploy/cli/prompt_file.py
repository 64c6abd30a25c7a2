"""Reads a file with one prompt on each line."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.cli.text_file import read_text
from autodeploy.errors import OptionError


@dataclass
class Entry:
    """One prompt, with what identifies it in the output."""

    prompt: Any
    labels: dict[str, Any]  # Copied to the result: the line's number, and its "id" if it has one.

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
    """Reads a prompt file, as JSON Lines or as plain text. Blank lines are skipped.

    Args:
        name: The file's path, or - for standard input.

    Returns:
        An entry for each prompt.

    Raises:
        OptionError: If the file has no prompt, is not text, or has a line that is not valid JSON.
        OSError: If it cannot be opened.
    """
    all_lines = read_text(name).split("\n")
    lines = {number: line for number, line in enumerate(all_lines, 1) if line.strip()}
    if not lines:
        raise OptionError(f"{name!r} holds no prompt.")
    if _is_json_lines(name, first_line=next(iter(lines.values()))):
        return [_from_json(name, number, line) for number, line in lines.items()]
    return [Entry(line, {"line": number}) for number, line in lines.items()]


def _is_json_lines(name: str, first_line: str) -> bool:
    """The file's suffix decides. If that says nothing, the first line must start like a JSON object."""
    suffix = Path(name).suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    if suffix == ".txt":
        return False
    return re.match(r'\{\s*"', first_line.lstrip()) is not None


def _from_json(name: str, number: int, line: str) -> Entry:
    try:
        prompt = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = str(error)
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg} at column {error.colno}"
        raise OptionError(f"{name!r}, line {number}: {reason}. Each line must be one whole JSON value.") from None
    labels = {"line": number}
    if isinstance(prompt, dict) and "id" in prompt:
        labels["id"] = prompt.pop("id")
    return Entry(prompt, labels)

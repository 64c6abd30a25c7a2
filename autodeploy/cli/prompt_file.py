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
    prompt: Any
    labels: dict[str, Any]  # Copied to the result: the line's number, and its "id" if it has one.


def read_prompts(name: str) -> list[Entry]:
    """JSON Lines if the name says so, or if it does not say .txt and the first line is a JSON object. Else text."""
    lines = {number: line for number, line in enumerate(read_text(name).split("\n"), 1) if line.strip()}
    if not lines:
        raise OptionError(f"{name!r} holds no prompt.")
    suffix = Path(name).suffix.lower()
    first = next(iter(lines.values())).lstrip()
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and re.match(r'\{\s*"', first)):
        return [_from_json(name, number, line) for number, line in lines.items()]
    return [Entry(line, {"line": number}) for number, line in lines.items()]


def _from_json(name: str, number: int, line: str) -> Entry:
    try:
        prompt = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise OptionError(f"{name!r}, line {number}: {reason}. Each line must be one whole JSON value.") from None
    labels = {"id": prompt.pop("id")} if isinstance(prompt, dict) and "id" in prompt else {}
    return Entry(prompt, {"line": number, **labels})

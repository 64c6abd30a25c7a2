"""What the readers and writers of all file forms share."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from autodeploy.errors import OptionError

Record = dict[str, Any]  # One row of the output. Its "error" is not null if it has failed.


@dataclass(slots=True)
class Row:
    """One row of the input.

    Attributes:
        number: Its first line, or its place in an array or a Parquet file, from 1. The command line's rows have None.
        value: A text, a JSON value, or a table's cells by their columns.
        problem: Why it could not be read, if so. The value then has what could.
        is_table_row: Whether its prompt is one cell, so that no other column is a part of it.
    """

    number: int | None
    value: Any
    problem: str | None = None
    is_table_row: bool = False


def plain_name(column: str) -> str:
    """Returns a column's name as an option is spelt: "Max tokens " becomes "max_tokens"."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def column_names(place: str, header: Sequence[str], known: Collection[str]) -> list[str]:
    """Gives each column of a table a name of its own.

    Args:
        place: The file and line of the header, for errors.
        header: Its cells. One that is empty or repeats another gets its position as a suffix.
        known: The names that have a meaning. They are recognized in any case and with spaces.

    Raises:
        OptionError: If several columns have one of those names.
    """
    spellings = {plain_name(name): name for name in known}
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        name = spellings.get(plain_name(cell), cell.strip())
        if name in names and name in known:
            raise OptionError(f"{place}: several columns are named {name!r}. Rename all but one.")
        while not name or name in names:
            name = f"{name or 'column'}_{position}"
        names[name] = None
    return list(names)


def renamed(columns: Record, taken: Collection[str]) -> Record:
    """Returns the input's columns, with "input_" before each name that the output needs for one of its own."""
    result = {}
    for name, value in columns.items():
        if name in taken:
            while name in columns:
                name = f"input_{name}"
        result[name] = value
    return result


def as_text(value: Any) -> str:
    """Returns a value for a cell that holds only text. Anything else becomes JSON, and a lone surrogate its escape."""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return value.encode(errors="backslashreplace").decode()

"""Reads prompts from the `prompt` column of a CSV or TSV file."""

import csv
import io
import logging
import sys
from collections.abc import Iterator

from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t"  # Spreadsheets write semicolons where the comma is the decimal mark.
_COLUMNS = ("prompt", "id")
_QUOTING = 'Put a cell that holds the delimiter, a quote or a line break in "quotes", and double the quotes in it.'


def find_delimiter(header: str, delimiters: str) -> str | None:
    """Returns the first of the delimiters that splits a line into several columns, of which one is `prompt`."""
    csv.field_size_limit(sys.maxsize)  # The default is shorter than a long prompt.
    for delimiter in delimiters:
        names = _column_names(next(csv.reader([header], delimiter=delimiter, skipinitialspace=True)))
        if len(names) > 1 and "prompt" in names:
            return delimiter
    return None


def read_rows(name: str, text: str, delimiter: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields the number of each row's first line, with its `prompt`, and its `id` if the table has that column.

    Args:
        name: The file's path, for errors.
        text: Its content.
        delimiter: What separates its cells.

    Raises:
        OptionError: If the header has no single `prompt` column, or a row does not fit it.
    """
    rows = _rows(name, text, delimiter)
    number, header = next(rows, (1, []))
    columns = _column_names(header)
    _check_header(name, number, columns)
    num_named = 1 + max(index for index, column in enumerate(columns) if column)
    for number, cells in rows:
        if len(cells) != len(columns) or any(cells[num_named:]):
            raise OptionError(f"{name!r}, line {number}: the cells do not fit the header's columns. {_QUOTING}")
        row = {column: cell for column, cell in zip(columns, cells, strict=True) if column in _COLUMNS}
        if not row["prompt"].strip():
            raise OptionError(f"{name!r}, line {number}: the prompt is empty. Fill it in, or remove the row.")
        yield number, row


def _rows(name: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not blank, with the number of its first line."""
    header = text.lstrip().partition("\n")[0]
    is_spaced = f"{delimiter} " in header  # As in "id, prompt". Otherwise a space belongs to its cell.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise OptionError(f"{name!r}, line {number}: the quotes are wrong ({str(error)!r}). {_QUOTING}") from None


def _column_names(header: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in header]


def _check_header(name: str, number: int, columns: list[str]) -> None:
    if "prompt" not in columns:
        raise OptionError(
            f"{name!r}, line {number}: the first row must name a column 'prompt', and it has {columns!r:.200}. To take"
            " each whole line as a prompt, give the file the suffix .txt."
        )
    for column in _COLUMNS:
        if columns.count(column) > 1:
            raise OptionError(f"{name!r}, line {number}: several columns are named {column!r}. Rename all but one.")
    unused = [column for column in columns if column and column not in _COLUMNS]
    if unused:
        logger.warning("Of %r, only 'prompt' and 'id' are read, and not %.200s.", name, ", ".join(map(repr, unused)))

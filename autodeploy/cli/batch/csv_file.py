"""Reads rows from a CSV or TSV file, and writes results as one."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from autodeploy.cli.batch.rows import Record, Row, as_text, column_names, plain_name
from autodeploy.errors import OptionError

DELIMITERS = ",;\t"  # Spreadsheets write semicolons where the comma is the decimal mark.
SUFFIXES = {".csv": ",", ".tsv": "\t"}  # With the delimiter of an output, and of a header that shows none.
MAX_CELL_LENGTH = 2**24  # Without a limit, a quote that is never closed would draw the whole file into memory.
_QUOTING = 'Put a cell that holds the delimiter, a quote or a line break in "quotes", and double the quotes in it.'
_SEPARATOR_HINT = re.compile(r"sep=.\s*")  # A first line by which a file tells Excel its delimiter.
# A spreadsheet may run a cell that starts so. Leading apostrophes match too, so that the escape can be undone.
_FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?")


def find_delimiter(start: str, delimiters: str, prompt_column: str) -> str | None:
    """Returns the first of the delimiters that splits a file's header into several columns, among them the prompts'."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    for delimiter in delimiters:
        reader = csv.reader(start.splitlines(keepends=True), delimiter=delimiter, skipinitialspace=True)
        header = next((cells for cells in reader if _has_content(cells, delimiter)), [])
        if len(header) > 1 and plain_name(prompt_column) in map(plain_name, header):
            return delimiter
    return None


def read(
    name: str, start: str, lines: Iterable[str], delimiter: str, prompt_column: str, known: Collection[str]
) -> Iterator[Row]:
    """Yields each row that is not blank.

    Args:
        name: The file's path, for errors.
        start: Its start, without leading white space.
        lines: All its lines.
        delimiter: What separates its cells.
        prompt_column: The column that it must have.
        known: The names of all columns that have a meaning.

    Raises:
        OptionError: If the header is not valid, or wrong quotes hide where a row ends.
    """
    is_spaced = f"{delimiter} " in start.partition("\n")[0]  # As in "id, prompt". Otherwise a space is its cell's.
    rows = _split(name, lines, delimiter, is_spaced)
    first = next((row for row in rows if _has_content(row.value, delimiter)), Row(1, []))
    place = f"{name!r}, line {first.number}"
    header = first.value
    columns = column_names(place, header, known)
    if prompt_column not in columns:
        raise OptionError(
            f"{place}: the first row must name a column {prompt_column!r}, and it has {header!r:.200}. Remove any rows"
            " above the header, or name the column with --prompt-column. To take each whole line as a prompt, give the"
            " file the suffix .txt."
        )
    num_named = 1 + max(index for index, cell in enumerate(header) if cell.strip())
    for row in rows:
        cells = row.value
        if len(cells) != len(header) or any(cell.strip() for cell in cells[num_named:]):
            row.problem = f"the cells do not fit the header's columns. {_QUOTING}"
        named = zip(columns[:num_named], header, cells, strict=False)
        row.value = {column: cell for column, title, cell in named if cell or title.strip()}
        yield row


def _has_content(cells: list[str], delimiter: str) -> bool:
    return any(cell.strip() for cell in cells) and not _SEPARATOR_HINT.fullmatch(delimiter.join(cells))


def _split(name: str, lines: Iterable[str], delimiter: str, is_spaced: bool) -> Iterator[Row]:
    """Yields the cells of each row that is not blank."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(number, cells, is_table_row=True)
            number = reader.line_num + 1
    except csv.Error as error:  # The cell may go on in the next line, which must not run as a row.
        problem = f"the quotes are wrong ({str(error)!r}). {_QUOTING}"
        if "field limit" in str(error):
            problem = f"a cell has over {MAX_CELL_LENGTH:,} characters. Close its quote, or shorten it."
        raise OptionError(f"{name!r}, line {number}: {problem}") from None


def write(name: str, delimiter: str, columns: Sequence[str], records: Iterable[Record]) -> None:
    """Writes a table with every text in quotes. Only with a byte order mark does Excel read it as UTF-8."""
    with open(name, "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(record.get(column)) for column in columns] for record in records)


def _cell(value: Any) -> Any:
    """Returns what to write for a value. A text that could be taken for a formula gets an apostrophe before it."""
    if value is None or isinstance(value, int | float):
        return value
    text = as_text(value)
    if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        return f"'{text}"
    return text

"""Chooses the form of a batch's output from its suffix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from autodeploy.cli.batch import csv_file
from autodeploy.cli.batch.input_file import PARQUET_SUFFIXES, InputFile
from autodeploy.cli.batch.rows import Record, Row
from autodeploy.errors import OptionError

Exporter = Callable[[Callable[[], Iterator[Record]]], None]  # It takes a function that reads all records anew.

_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")


def suffix_of_table(name: str | None) -> str | None:
    """Returns the suffix of an output if it is that of a table."""
    suffix = Path(name or "").suffix.lower()
    return suffix if suffix in (*csv_file.SUFFIXES, *PARQUET_SUFFIXES) else None


def exporter(name: str | None, heads: Sequence[str], results: Sequence[str], rows: Iterable[Row]) -> Exporter | None:
    """Returns what writes the finished output as a table, or None if it stays JSON Lines.

    Args:
        name: The output's path.
        heads: The columns that come from the input.
        results: The columns that follow them.
        rows: The input.

    Raises:
        OptionError: If the output cannot have the form that its suffix asks for.
    """
    if name is None:
        return None
    if Path(name).suffix.lower() in _WORKBOOK_SUFFIXES:
        raise OptionError(f"{name!r} names a workbook, which cannot be written. Give it the suffix .csv.")
    suffix = suffix_of_table(name)
    if not suffix:
        return None
    if not results:
        raise OptionError(f"These results are JSON Lines, and no table. Give {name!r} the suffix .jsonl.")
    columns = [*heads, *results]
    if suffix in csv_file.SUFFIXES:
        return lambda read_records: csv_file.write(name, csv_file.SUFFIXES[suffix], columns, read_records())
    from autodeploy.cli.batch import parquet_file

    if isinstance(rows, InputFile) and rows.is_parquet:
        return partial(parquet_file.write_beside, name, rows.file, results)
    return partial(parquet_file.write, name, columns)

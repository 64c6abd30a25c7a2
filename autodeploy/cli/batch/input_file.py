"""The input of a batch: lines of text, JSON, a table or Parquet. It can be read several times, a row at a time."""

import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

from autodeploy.cli.batch import csv_file, json_file
from autodeploy.cli.batch.rows import Row
from autodeploy.cli.text_file import read_pieces
from autodeploy.errors import OptionError

PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'(\{|\[[\s\[]*\{?)\s*"')  # An object, or an array of objects or of texts.
_START_LENGTH = 2**16  # Characters from which the form is told.
_WORKBOOK = "a workbook or an archive. Save the sheet as CSV UTF-8"
_OTHER_FORMS = {  # By their first bytes.
    b"PK\x03\x04": _WORKBOOK,
    b"\xd0\xcf\x11\xe0": _WORKBOOK,
    b"\x1f\x8b": "compressed. Unpack it, or pipe it to --input -",
}


class InputFile:
    """The rows of a file. Its suffix says which form it has, or else its start does.

    Args:
        name: The file's path, or - for standard input.
        file: The open file, which can seek.
        prompt_column: The column that a table must have.
        known: The names of all columns that have a meaning.

    Raises:
        OptionError: If the file has a form that is not read.
    """

    def __init__(self, name: str, file: IO[bytes], prompt_column: str, known: Collection[str]) -> None:
        self.name = name
        self.file = file
        self._prompt_column = prompt_column
        self._known = known
        self._suffix = Path(name).suffix.lower()
        self._stamp = self._current_stamp()
        file.seek(0)
        magic = file.read(5)
        self.is_parquet = magic == b"PAR1\x15" or self._suffix in PARQUET_SUFFIXES
        for start, form in _OTHER_FORMS.items():
            if magic.startswith(start):
                raise OptionError(f"{name!r} is {form}.")

    def __iter__(self) -> Iterator[Row]:
        """Yields each row that is not blank. Raises `OptionError` if the file as a whole cannot be read."""
        for row in self._rows():
            self.check_unchanged()
            yield row
        self.check_unchanged()

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise OptionError(f"{self.name!r} has changed while it was being read. Run the job on a finished file.")

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def _rows(self) -> Iterator[Row]:
        if self.is_parquet:
            from autodeploy.cli.batch import parquet_file

            return parquet_file.read(self.name, self.file, self._known)
        start = self._start()
        if not start:
            return iter(())
        lines = read_pieces(self.name, self.file)
        has_other_suffix = self._suffix in (".txt", *csv_file.SUFFIXES)
        if self._suffix in _JSON_SUFFIXES or (not has_other_suffix and _JSON_START.match(start)):
            if json_file.is_document(start):
                return json_file.read_document(self.name, start, read_pieces(self.name, self.file, _START_LENGTH))
            return json_file.read_lines(lines)

        # Spreadsheets give a table with tabs the suffix .txt.
        delimiters = "\t" if self._suffix == ".txt" else csv_file.DELIMITERS
        delimiter = csv_file.find_delimiter(start, delimiters, self._prompt_column)
        delimiter = delimiter or csv_file.SUFFIXES.get(self._suffix)
        if delimiter:
            return csv_file.read(self.name, start, lines, delimiter, self._prompt_column, self._known)
        return (Row(number, line.removesuffix("\n")) for number, line in enumerate(lines, 1) if line.strip())

    def _start(self) -> str:
        """Returns the start of the text, without leading white space."""
        start = ""
        with closing(read_pieces(self.name, self.file, _START_LENGTH)) as pieces:
            for piece in pieces:
                start += piece if start else piece.lstrip()
                if len(start) >= _START_LENGTH:
                    break
        return start


@contextmanager
def open_input(name: str, prompt_column: str = "prompt", known: Collection[str] = ()) -> Iterator[InputFile]:
    """Opens an `InputFile`. Standard input or a pipe is first copied to a temporary file.

    Raises:
        OSError: If it cannot be opened.
    """
    with ExitStack() as stack:
        file = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
        if name == "-" or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            copy.flush()
            file = copy
        yield InputFile(name, file, prompt_column, {"id", *known, prompt_column})

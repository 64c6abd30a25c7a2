"""Writes the results of a batch as JSON Lines, so that a run that was stopped can go on where it was.

While `FILE` is unfinished, `FILE.unfinished` says which job it belongs to. The lines themselves say how far that got.
A table is written from such lines once they are all there. Until then they are in `FILE.part`.
"""

import fcntl
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from autodeploy.cli.batch.rows import Record
from autodeploy.cli.batch.tables import Exporter
from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

Job = dict[str, str]  # A digest of each thing that decides the results, under the name that an error gives it.


class Output:
    """A stream for results, such as standard output. Every run writes it from the start.

    Attributes:
        num_done: How many results it holds.
        num_failed: How many of those are errors.
    """

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        self._name = name
        self.num_done = 0
        self.num_failed = 0

    def start(self, job: Job) -> None:
        """Takes the job's full description, once the model has loaded. Nothing is written or erased before this."""

    def write_all(self, records: Iterable[Record]) -> None:
        """Writes each record as soon as it is known."""
        for record in records:
            try:
                self._append(_encode(record) + b"\n")
            except BrokenPipeError:
                raise
            except OSError as error:
                raise self._write_error(error) from None
            self._count(record)

    def _count(self, record: Record) -> None:
        self.num_done += 1
        self.num_failed += record.get("error") is not None

    def _append(self, data: bytes) -> None:
        while data:  # A disk that is nearly full takes only a part.
            data = data[self._file.write(data) :]
        self._file.flush()

    def _write_error(self, error: OSError) -> OSError:
        return OSError(f"Cannot write to {self._name} ({error.strerror}).")


class OutputFile(Output):
    """A regular file of results, which a later run of the same job continues.

    Args:
        file: The file, unbuffered, locked and open for appending.
        name: The output's path. The file has another if the output is a table.
        job: What is known of the job before the model loads.
        heads: The first fields of each record, which are known from the input alone.
        overwrite: Whether to start from the first record, whatever the file holds.

    Raises:
        OptionError: If the file is unfinished, and is not this job's.
    """

    def __init__(self, file: IO[bytes], name: str, job: Job, heads: Iterable[Record], overwrite: bool) -> None:
        super().__init__(file, name)
        self._path = Path(file.name).resolve()
        self._marker = Path(f"{Path(name).resolve()}.unfinished")
        self._size = 0  # Of the lines that are done, in bytes.
        if overwrite or not os.path.exists(self._marker):
            return
        with open(self._path, "rb") as lines:
            if lines.readline().endswith(b"\n"):  # Otherwise there is nothing to lose.
                self._check_job(job)
                lines.seek(0)
                self._count_done(lines, iter(heads))

    def start(self, job: Job) -> None:
        if self.num_done:
            self._check_job(job)
            logger.warning("%r has %d results already. The run goes on.", self._name, self.num_done)
        self._file.truncate(self._size)
        if self.num_done:
            return
        os.fsync(self._file.fileno())  # The marker must never stand beside the lines of an earlier job.
        try:
            with open(self._marker, "w") as marker:
                json.dump(job, marker)
                marker.flush()
                os.fsync(marker.fileno())
        except OSError as error:
            self._remove_marker()
            logger.warning(
                "Cannot write %r (%s), so this run cannot go on if it is stopped.", str(self._marker), error.strerror
            )

    def write_all(self, records: Iterable[Record]) -> None:
        """Writes the remaining records, and then marks the file as finished."""
        super().write_all(records)
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._write_error(error) from None
        self._finish()

    def _finish(self) -> None:
        self._remove_marker()

    def _append(self, data: bytes) -> None:
        try:
            super()._append(data)
        except BaseException:
            self._file.truncate(self._size)
            raise
        self._size += len(data)

    def _write_error(self, error: OSError) -> OSError:
        return OSError(
            f"Cannot write {self._path.name!r} in {str(self._path.parent)!r} ({error.strerror}). It holds"
            f" {self.num_done} results. Make room there, and run the same command again."
        )

    def _remove_marker(self) -> None:
        with suppress(OSError):
            self._marker.unlink()

    def _check_job(self, job: Job) -> None:
        try:
            earlier = dict(json.loads(self._marker.read_bytes()))
        except (ValueError, TypeError):
            raise self._refusal(f"{self._marker.name!r}, which describes its job, is damaged") from None
        differences = [name for name in job if job[name] != earlier.get(name)]
        if differences:
            raise self._refusal(
                f"belongs to a job that differs in its {', '.join(differences)}. Run that job again to finish it"
            )

    def _count_done(self, lines: Iterable[bytes], heads: Iterator[Record]) -> None:
        """Counts the lines that are whole. Only the last may be broken, as it is if its writer was killed."""
        is_broken = False
        for line in lines:
            record = _decode(line)
            if is_broken or (record is not None and not _starts_as(line, next(heads, None))):
                raise self._refusal(f"its line {self.num_done + 1} is not what this job wrote")
            is_broken = record is None
            if record is not None:
                self._count(record)
                self._size += len(line)

    def _refusal(self, reason: str) -> OptionError:
        return OptionError(
            f"{self._name!r} is unfinished, and {reason}. To start anew, name another output or pass --overwrite."
        )


class TableOutput(OutputFile):
    """The lines from which `export` writes a table at the end. The other arguments are those of `OutputFile`."""

    def __init__(
        self, file: IO[bytes], name: str, job: Job, heads: Iterable[Record], overwrite: bool, export: Exporter
    ) -> None:
        super().__init__(file, name, job, heads, overwrite)
        self._export = export

    def _finish(self) -> None:
        try:
            self._export(self._read_records)
            with open(self._name, "ab") as table:
                os.fsync(table.fileno())
        except OSError as error:
            raise OSError(
                f"Cannot write {self._name!r} ({error.strerror or error}). All results are in {self._path.name!r}."
                " Mend that, and run the same command again."
            ) from None
        super()._finish()
        self._path.unlink()

    def _read_records(self) -> Iterator[Record]:
        with open(self._path, "rb") as lines:
            yield from map(json.loads, lines)


@contextmanager
def open_output(
    name: str | None,
    source: str | None,
    job: Job,
    heads: Iterable[Record],
    overwrite: bool,
    export: Exporter | None = None,
) -> Iterator[Output]:
    """Opens the output of a batch. Call this before the model loads, so that a mistake shows at once.

    Args:
        name: The output's path. None and - stand for standard output.
        source: The input's path, which must be another file.
        job: What is known of the job so far.
        heads: The first fields of each record.
        overwrite: Whether an unfinished file is replaced too.
        export: What writes the output, if it is a table.

    Raises:
        OptionError: If the file cannot be written, is being written, or is an unfinished one of another job.
    """
    if name is None or name == "-":
        yield Output(sys.stdout.buffer, "standard output")
        return
    path = f"{name}.part" if export else name
    for written in filter(os.path.exists, (name, path)):
        if source not in (None, "-") and os.path.samefile(written, str(source)):
            raise OptionError(f"--output would overwrite the prompts in {source!r}. Name another file.")
    if export and os.path.exists(name) and not (os.path.isfile(name) and os.access(name, os.W_OK)):
        raise OptionError(f"Cannot write {name!r}. A table must be a regular file that may be written.")
    is_new = not os.path.exists(path)
    with _open_to_append(path) as file:
        if not os.path.isfile(path):  # A pipe or a device.
            yield Output(file, repr(name))
            return
        _lock(file, name)
        try:
            if export:
                yield TableOutput(file, name, job, heads, overwrite, export)
            else:
                yield OutputFile(file, name, job, heads, overwrite)
        finally:
            with suppress(OSError):
                if is_new and not os.path.getsize(path):
                    Path(path).resolve().unlink()


def _open_to_append(name: str) -> IO[bytes]:
    try:
        return open(name, "ab", buffering=0)
    except OSError as error:
        folder = os.path.dirname(os.path.abspath(name))
        raise OptionError(
            f"Cannot write {name!r} in {folder!r} ({error.strerror}). Name a file in an existing, writable folder."
        ) from None


def _lock(file: IO[bytes], name: str) -> None:
    """Keeps other runs away from the file until it is closed, or this process ends in any way."""
    is_taken = False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks.
        is_taken = isinstance(error, BlockingIOError)
    if is_taken or not os.fstat(file.fileno()).st_nlink:  # A run that fails removes its empty file.
        raise OptionError(f"Another run is writing {name!r}. Wait for it, or name another output.")


def _encode(record: Record) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")


def _decode(line: bytes) -> Any:
    """Returns the value of a line, or None if the line is not whole."""
    if not line.endswith(b"\n"):
        return None
    try:
        return json.loads(line)
    except ValueError:
        return None


def _starts_as(line: bytes, head: Record | None) -> bool:
    """Returns whether a line is the record with this head. Beyond the end of the input there is none."""
    return head is not None and line.startswith(_encode(head).removesuffix(b"}") + b",")

"""Reads rows from a Parquet file, and writes results as one. Only this module needs pyarrow."""

import base64
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import IO, Any

from autodeploy.cli.batch.rows import Record, Row, as_text, column_names, renamed
from autodeploy.errors import OptionError, describe

try:
    import pyarrow
    import pyarrow.parquet
except ImportError as missing:
    raise OptionError(
        f"Parquet files need pyarrow ({describe(missing)}). Install autodeploy with its extra [parquet]."
    ) from None

_BATCH_ROWS = 256  # So many rows are Python objects at once.
_READ_BYTES = 2**16  # Without a buffer, a column of a whole row group is read at once.
_GROUP_BYTES = 2**23  # Of a row group that is written.
_WHOLE_PROMPTS = {"messages", "prompt_token_ids"}


def read(name: str, file: IO[bytes], known: Collection[str]) -> Iterator[Row]:
    """Yields each row, with values that JSON can hold. `known` has the names of the columns that have a meaning.

    Raises:
        OptionError: If the file is damaged, or several columns have one of those names.
    """
    number = 0
    try:
        source = _open(file)
        columns = column_names(repr(name), source.schema_arrow.names, known)
        is_table = _WHOLE_PROMPTS.isdisjoint(columns)
        for batch in _batches(source):
            for cells in zip(*map(_values, batch.columns), strict=True):
                number += 1
                yield Row(number, dict(zip(columns, map(_plain, cells), strict=True)), is_table_row=is_table)
    except OptionError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise OptionError(f"{name!r} cannot be read as Parquet ({describe(error)}). Write it again.") from None


def _open(file: IO[bytes]) -> Any:
    return pyarrow.parquet.ParquetFile(file, buffer_size=_READ_BYTES, pre_buffer=False)


def _batches(source: Any) -> Iterator[Any]:
    return source.iter_batches(_BATCH_ROWS, use_threads=False)


def _values(column: Any) -> list[Any]:
    if pyarrow.types.is_temporal(column.type):  # Python's types have no nanoseconds.
        column = column.cast(pyarrow.string())
    return column.to_pylist()


def _plain(value: Any) -> Any:
    match value:
        case float():
            return value if math.isfinite(value) else None
        case str() | int() | None:
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict():  # A struct has every field that any of its rows has.
            return {key: _plain(item) for key, item in value.items() if item is not None}
    return str(value)


def write(name: str, columns: Sequence[str], read_records: Callable[[], Iterator[Record]]) -> None:
    """Writes a table. The records are read twice, first for the types of the columns."""
    schema = _schema(columns, read_records())
    records = read_records()
    chunks = iter(lambda: list(islice(records, _BATCH_ROWS)), [])
    _write_batches(name, schema, (_arrays(schema, chunk) for chunk in chunks))


def write_beside(
    name: str, source_file: IO[bytes], results: Sequence[str], read_records: Callable[[], Iterator[Record]]
) -> None:
    """Writes the columns of a Parquet input with their own types, and then the columns of the results."""
    source = _open(source_file)
    added = _schema(["line", *results], read_records())
    names = column_names(repr(name), source.schema_arrow.names, known=())
    fields = renamed(dict(zip(names, source.schema_arrow, strict=True)), taken=added.names)
    schema = pyarrow.schema([added[0], *(field.with_name(key) for key, field in fields.items()), *list(added)[1:]])
    records = read_records()

    def arrays_of(batch: Any) -> list[Any]:
        line, *others = _arrays(added, list(islice(records, batch.num_rows)))
        return [line, *batch.columns, *others]

    _write_batches(name, schema, map(arrays_of, _batches(source)))


def _write_batches(name: str, schema: Any, batches: Iterator[list[Any]]) -> None:
    with open(name, "wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        group = []
        num_bytes = 0
        for arrays in batches:
            group.append(pyarrow.record_batch(arrays, schema=schema))
            num_bytes += group[-1].nbytes
            if num_bytes >= _GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group))
                group = []
                num_bytes = 0
        if group:
            writer.write_table(pyarrow.Table.from_batches(group))


def _schema(columns: Sequence[str], records: Iterator[Record]) -> Any:
    """Gives a column of numbers, of booleans or of embeddings that type. Any other is text."""
    kinds: dict[str, set[str]] = defaultdict(set)
    for record in records:
        for column, value in record.items():
            if value is not None:
                kinds[column].add(_kind(value))
    types = [
        ({"bool"}, pyarrow.bool_()),
        ({"int", "long"}, pyarrow.int64()),
        ({"int", "float"}, pyarrow.float64()),
        ({"floats"}, pyarrow.list_(pyarrow.float64())),
    ]
    fields = []
    for column in columns:
        fitting = [type_ for allowed, type_ in types if kinds[column] and kinds[column] <= allowed]
        fields.append((column, fitting[0] if fitting else pyarrow.string()))
    return pyarrow.schema(fields)


def _kind(value: Any) -> str:
    if type(value) is int and abs(value) > 2**53:  # A float64 would round it.
        return "long" if abs(value) < 2**63 else "str"
    if isinstance(value, list) and set(map(type, value)) == {float}:
        return "floats"
    return type(value).__name__


def _arrays(schema: Any, records: list[Record]) -> list[Any]:
    arrays = []
    for field in schema:
        values = [record.get(field.name) for record in records]
        if field.type == pyarrow.string():
            values = [None if value is None else as_text(value) for value in values]
        arrays.append(pyarrow.array(values, field.type))
    return arrays

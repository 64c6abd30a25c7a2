"""Matrices in the layout of the CPU kernels, in one file that is mapped and not read. Only the compile cache has it."""

import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy
from pydantic import BaseModel

from autodeploy.core.packed_matrix import PackedMatrix
from autodeploy.core.values import Values
from autodeploy.store.folder import Folder
from autodeploy.utils.lazy_torch import torch
from autodeploy.utils.pages import in_huge_pages

_INDEX_FILE = "packed.json"
DATA_FILE = "packed.bin"
_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


class _MatrixRecord(BaseModel):
    sizes: dict[str, int]
    arrays: dict[str, tuple[int, int]]  # Where each starts and stops in the file.


class _Index(BaseModel):
    stamp: tuple[int, int]  # The file's size and time of modification.
    matrices: dict[str, _MatrixRecord]


def write_packed(folder: Path, matrices: Mapping[str, PackedMatrix]) -> None:
    """Writes the matrices into an existing folder."""
    records = {}
    pieces = []
    size = 0
    for key, matrix in matrices.items():
        spans = {}
        for name, array in matrix.arrays.items():
            spans[name] = (size, size + array.nbytes)
            padding = _ALIGNMENT - array.nbytes % _ALIGNMENT
            pieces += [_bytes_of(array), memoryview(bytes(padding))]
            size += array.nbytes + padding
        records[key] = _MatrixRecord(sizes=matrix.sizes, arrays=spans)
    _write_in_huge_pages(folder / DATA_FILE, pieces)
    index = _Index(stamp=_stamp(folder / DATA_FILE), matrices=records)
    (folder / _INDEX_FILE).write_text(index.model_dump_json())


def _bytes_of(values: Values) -> memoryview:
    if not isinstance(values, numpy.ndarray):
        values = values.view(-1).view(torch.uint8).numpy()
    return values.data


def _write_in_huge_pages(path: Path, pieces: list[memoryview]) -> None:
    """Writes whole huge pages at a time. Linux can then cache and map the file in those, which speeds up decoding."""
    with open(path, "wb") as file:
        pending = bytearray()
        for piece in pieces:
            head = -len(pending) % _HUGE_PAGE
            pending += piece[:head]
            if len(pending) % _HUGE_PAGE:
                continue
            rest = piece[head:]
            tail = len(rest) - len(rest) % _HUGE_PAGE
            file.write(pending)
            file.write(rest[:tail])
            pending = bytearray(rest[tail:])
        file.write(pending)


def map_packed(folder: Folder) -> dict[str, PackedMatrix]:
    """Maps what `write_packed` wrote. Processes that map the same file share its memory.

    As with a checkpoint, a file that nothing has written to is trusted. Any other must match its checksum.

    Raises:
        CheckpointError: A file is damaged.
    """
    with folder.reading(_INDEX_FILE):
        index = _Index.model_validate(folder.json(_INDEX_FILE))
    path = folder.path / DATA_FILE
    with folder.reading(DATA_FILE):
        if _stamp(path) != index.stamp:
            folder.checked(DATA_FILE)
        with open(path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    data = numpy.frombuffer(in_huge_pages(mapping), numpy.uint8)
    matrices = {}
    for key, record in index.matrices.items():
        arrays: dict[str, Values] = {name: data[start:stop] for name, (start, stop) in record.arrays.items()}
        matrices[key] = PackedMatrix(record.sizes, arrays)
    return matrices


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns

"""A pytest plugin, which `make sanitize` loads: the kernels run under AddressSanitizer and UBSan.

AddressSanitizer sees only the ends of allocations. So here each of the arena's tensors is an allocation of its own, and
during a step the rows and indices that the step does not have are out of bounds too.
"""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from autodeploy.backends.cpu import build, library
from autodeploy.backends.cpu.memory import Arena
from autodeploy.backends.cpu.program import CpuProgram
from tests.support.paths import ROOT

FOLDER = ROOT / "build/sanitize"
FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
_RUNTIME = ctypes.CDLL(None)
_run = CpuProgram._run


def is_active():
    """Whether AddressSanitizer's runtime is loaded."""
    return hasattr(_RUNTIME, "__asan_init")


def pytest_configure():
    """Builds the kernels with the sanitizers, and makes the CPU backend use that build."""
    if not is_active():
        raise pytest.UsageError("AddressSanitizer's runtime must be preloaded. Run `make sanitize`.")
    build.FLAGS += FLAGS
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(_build, library.usable_libraries()))
    library.usable_libraries.cache_clear()
    library.__file__ = str(FOLDER / "library.py")  # It loads what lies beside it.
    Arena.take = _allocate_separately
    CpuProgram._run = _run_within_the_step


def _build(name):
    output = FOLDER / f"lib{name}.so"
    inputs = [__file__, build.__file__, *build.SOURCES.iterdir()]
    if not output.exists() or output.stat().st_mtime < max(Path(path).stat().st_mtime for path in inputs):
        build.compile_library(build.SET_FLAGS[name], output)


def _allocate_separately(arena, shape, dtype=torch.float32):
    tensor = torch.zeros(shape, dtype=dtype)
    arena.blocks.append(tensor)
    arena.used += math.prod(shape) * dtype.itemsize
    return tensor


def _run_within_the_step(program, step, *rest):
    """`CpuProgram._run`, with the rows and indices beyond the step's own marked as out of bounds."""
    spares = {tensor.data_ptr(): tensor[len(getattr(step, name)) :] for name, tensor in program.indices.items()}
    for node, buffer in sorted(program.buffers.items(), key=lambda item: item[0] not in program.on_logit_rows):
        if node.op != "columns" and buffer.is_floating_point():  # Of the nodes that share it, the longest comes last.
            spares[buffer.data_ptr()] = buffer[program._num_rows(node, step) :]
    with ExitStack() as stack:
        for spare in filter(torch.numel, spares.values()):
            region = ctypes.c_void_p(spare.data_ptr()), ctypes.c_size_t(spare.nbytes)
            _RUNTIME["__asan_poison_memory_region"](*region)
            stack.callback(_RUNTIME["__asan_unpoison_memory_region"], *region)
        return _run(program, step, *rest)

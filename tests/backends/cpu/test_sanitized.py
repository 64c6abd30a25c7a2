"""`make sanitize` must be able to fail: each fault that is planted here ends a process with a report."""

import subprocess
import sys

import pytest

from tests.support import sanitized
from tests.support.paths import ROOT

pytestmark = pytest.mark.skipif(not sanitized.is_active(), reason="`make sanitize` runs it")

SCRIPT = """
import os
from tests.support import sanitized
from functools import partial
from tests.support.op_cases import ROW_OPS, Case, run
from autodeploy.backends.cpu.library import ffi, usable_libraries
from autodeploy.backends.cpu.program import CpuProgram

sanitized.pytest_configure()
case = Case()
native = partial(CpuProgram, library=usable_libraries()["baseline"])
program = case.program(native, ROW_OPS["gather"](case), threads=1)
lookup, gather, _ = program.segments[0].instructions
run(program, [3])
print("So far all is well.", flush=True)
{}
run(program, [3])
"""
FAULTS = {
    "one past a weight": ("gather.gather.index += 1", "AddressSanitizer: heap-buffer-overflow"),
    "one past the step's rows": ("gather.out.data += 1", "AddressSanitizer: use-after-poison"),
    "undefined": (
        "lookup.embedding.ids = ffi.cast('void *', ffi.cast('char *', lookup.embedding.ids) + 1)",
        "misaligned",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    fault, report = FAULTS[name]
    command = [sys.executable, "-c", SCRIPT.format(fault)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.stdout == "So far all is well.\n", done.stderr
    assert done.returncode
    assert report in done.stderr

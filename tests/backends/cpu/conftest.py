"""Fixtures that run a test on every build of the CPU kernels."""

import os
import platform
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path

import pytest

from autodeploy.backends.cpu import build
from autodeploy.backends.cpu.library import Library, usable_libraries
from autodeploy.backends.cpu.program import CpuProgram
from tests.support import emulated_neon

# They differ from "neoni8mm" only in the integer matmul.
OTHER_NEONS = [pytest.param(name, marks=pytest.mark.heavy) for name in ("neondot", "neon")]
# It takes over a minute to compile, and adds little on a CPU that runs AVX-512 itself.
SHAPES = pytest.param("avx512 shapes", marks=[pytest.mark.heavy] if "avx512" in usable_libraries() else [])


@pytest.fixture(scope="module", params=["avx512vnni", "avx512", "avx2", "neoni8mm", *OTHER_NEONS, "baseline", SHAPES])
def library(request, tmp_path_factory):
    """Each build of the kernels in turn."""
    return _library(request.param, tmp_path_factory.getbasetemp())


@cache
def _library(name, scratch):
    installed = usable_libraries()
    assert "baseline" in installed, "the kernels were not built"
    folder = Path(tempfile.mkdtemp(dir=scratch))
    if name == "avx512 shapes":  # Its vector width and tiles, on the instructions that any machine has.
        build.compile_library(["-DAD_AVX512_SHAPES", "-O1"], folder / "shapes.so")
        return Library(folder / "shapes.so", name)
    if name.startswith("neon") and platform.machine() == "x86_64":
        if not all(map(shutil.which, emulated_neon.TOOLS)):
            reason = f"needs {' and '.join(emulated_neon.TOOLS)}"
            if os.environ.get("CI"):
                pytest.fail(reason)
            pytest.skip(reason)
        return emulated_neon.EmulatedNeon(name, folder, installed["baseline"])
    if name not in installed:
        pytest.skip(f"{name} is not built, or this CPU lacks it")
    return installed[name]


@pytest.fixture
def native(library):
    """Makes a `CpuProgram` on that build."""
    if isinstance(library, emulated_neon.EmulatedNeon):
        library.tensors.clear()
    return partial(CpuProgram, library=library)

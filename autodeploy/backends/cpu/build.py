"""Compiles the C kernels, once per instruction set. setup.py runs this file, so it needs only the standard library."""

import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-Wall", "-Wno-psabi"]
_AVX512 = ["-DAD_AVX512", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mf16c", "-mprfchw"]
SET_FLAGS = {
    "avx512vnni": [*_AVX512, "-DAD_VNNI", "-mavx512vnni"],
    "avx512": _AVX512,
    "avx2": ["-DAD_AVX2", "-mavx2", "-mfma", "-mf16c"],
    "neoni8mm": ["-DAD_NEON", "-DAD_DOTPROD", "-DAD_I8MM", "-march=armv8.2-a+dotprod+i8mm"],
    "neondot": ["-DAD_NEON", "-DAD_DOTPROD", "-march=armv8.2-a+dotprod"],
    "neon": ["-DAD_NEON"],
    "baseline": [],
}


def kernel_sets() -> list[str]:
    """The instruction sets that kernels are built for on this machine's architecture, widest first."""
    arm = ["neoni8mm", "neondot", "neon"]
    tuned = {"x86_64": ["avx512vnni", "avx512", "avx2"], "aarch64": arm, "arm64": arm}
    return [*tuned.get(platform.machine(), []), "baseline"]


def compile_library(flags: Sequence[str], output: Path) -> None:
    """Builds one shared library with $CC. A compiler that has no OpenMP gives kernels that run on one thread.

    Args:
        flags: Those of one instruction set, from `SET_FLAGS`.
        output: The file to write.
    """
    command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *flags, "-shared", "-fPIC"]
    command += [*map(str, sorted(SOURCES.glob("*.c"))), "-lm", "-o", str(output)]
    output.parent.mkdir(parents=True, exist_ok=True)
    if subprocess.run([*command, "-fopenmp"], check=False).returncode:
        subprocess.run([*command, "-Wno-unknown-pragmas"], check=True)

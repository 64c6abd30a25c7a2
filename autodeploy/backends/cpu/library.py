"""Loads one build of the kernels, and calls it."""

import ctypes
import logging
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy
from cffi import FFI

from autodeploy.backends.cpu.build import SOURCES, kernel_sets
from autodeploy.core.values import Values

logger = logging.getLogger(__name__)

KERNELS_VARIABLE = "AUTODEPLOY_CPU_KERNELS"  # Names the build to use.

ffi: Any = FFI()
ffi.cdef((SOURCES / "program.h").read_text())

Fields = dict[str, Any]  # The members of a struct of program.h. Those that are left out are zero.


class Library:
    """One build of the C kernels, for one instruction set.

    Attributes:
        c: The functions and constants of program.h.
        prefers_int16: Whether its int16 matmuls are faster than its float ones.
        panel_width: The outputs in one panel of a weight.
    """

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self.path = path
        self.prefers_int16 = name.startswith("avx")
        self.c: Any = ffi.dlopen(str(path))
        self.panel_width: int = self.c.ad_panel_width()

    def enum(self, name: str) -> int:
        """The value of a constant of program.h, by its name in either case."""
        return getattr(self.c, name.upper())

    def pointer(self, values: Values | None) -> Any:
        """A C pointer to the data of a tensor or an array, or a null pointer for None. The caller keeps that alive."""
        if values is None:
            return ffi.NULL
        return ffi.cast("void *", self.address(values))

    @staticmethod
    def address(values: Values) -> int:
        """Where the data of a tensor or an array begins."""
        return values.ctypes.data if isinstance(values, numpy.ndarray) else values.data_ptr()

    def replay(self, instructions: Any, batch: Any, workspace: Any, seconds: Any = ffi.NULL) -> None:
        """Runs instructions on one step, with the arguments of `ad_replay`. Other Python threads run meanwhile."""
        self.c.ad_replay(instructions, len(instructions), batch, workspace, seconds)


@cache
def usable_libraries() -> dict[str, Library]:
    """The builds that were installed and that this CPU can run, widest instruction set first."""
    _load_openmp()
    baseline = _load("baseline")
    if baseline is None:
        return {}
    supported = {"avx512": baseline.c.ad_cpu_has_avx512(), "avx2": baseline.c.ad_cpu_has_avx2()}
    supported["avx512vnni"] = supported["avx512"] and baseline.c.ad_cpu_has_vnni()
    supported["neondot"] = baseline.c.ad_cpu_has_dotprod()
    supported["neoni8mm"] = supported["neondot"] and baseline.c.ad_cpu_has_i8mm()
    libraries = {}
    for name in kernel_sets():
        if not supported.get(name, True):
            continue
        library = _load(name)
        if library is not None:
            libraries[name] = library
    return libraries


def _load_openmp() -> None:
    """Loads PyTorch's own OpenMP runtime, if it has one. The kernels then share it, whichever of them comes first."""
    spec = find_spec("torch")
    assert spec
    for path in Path(str(spec.origin)).parent.glob("lib/libgomp.so*"):
        ctypes.CDLL(str(path))


def _load(name: str) -> Library | None:
    try:
        return Library(Path(__file__).with_name(f"lib{name}.so"), name)
    except OSError as error:
        logger.info("The %s kernels do not load: %s", name, error)
        return None

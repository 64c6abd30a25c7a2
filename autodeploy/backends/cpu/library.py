"""Loads one build of the kernels, and calls it."""

import logging
from functools import cache
from pathlib import Path
from typing import Any

from cffi import FFI
from torch import Tensor

from autodeploy.backends.cpu.build import SOURCES, kernel_sets

logger = logging.getLogger(__name__)

ffi: Any = FFI()
ffi.cdef((SOURCES / "program.h").read_text())


class Library:
    """The header's constants are attributes of `c`."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        # Whether its products of 16-bit integers are faster than those of floats.
        self.prefers_int16 = name.startswith("avx")
        self.c: Any = ffi.dlopen(str(path))
        self.panel_width: int = self.c.ad_panel_width()

    def pointer(self, tensor: Tensor | None) -> Any:
        """The caller keeps the tensor alive."""
        return ffi.NULL if tensor is None else ffi.cast("void *", tensor.data_ptr())

    def replay(self, instructions: Any, batch: Any, workspace: Any, seconds: Any = ffi.NULL) -> None:
        """Other Python threads run meanwhile."""
        self.c.ad_replay(instructions, len(instructions), batch, workspace, seconds)


@cache
def usable_libraries() -> dict[str, Library]:
    """The builds that were installed and that this CPU can run, widest instruction set first."""

    def load(name: str) -> Library | None:
        try:
            return Library(Path(__file__).with_name(f"lib{name}.so"), name)
        except OSError as error:
            logger.info("The %s kernels do not load: %s", name, error)
            return None

    baseline = load("baseline")
    if baseline is None:
        return {}
    runs = {"avx512": baseline.c.ad_cpu_has_avx512(), "avx2": baseline.c.ad_cpu_has_avx2()}
    runs["avx512vnni"] = runs["avx512"] and baseline.c.ad_cpu_has_vnni()
    return {name: library for name in kernel_sets() if runs.get(name, True) and (library := load(name))}

"""Builds the CPU kernels. All else about the package is in pyproject.toml."""

import os
import runpy
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

BUILD = runpy.run_path("autodeploy/backends/cpu/build.py")
# An install from source makes do with the kernels that compile. A wheel for other machines needs all, with threads.
IS_STRICT = bool(os.environ.get("AUTODEPLOY_STRICT_BUILD"))


class BuildKernels(build_ext):
    """The kernels are plain shared libraries, tied to neither Python nor PyTorch."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def build_extension(self, ext: Extension) -> None:
        try:
            BUILD["compile_library"](ext.extra_compile_args, Path(self.get_ext_fullpath(ext.name)))
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def kernel_library(name: str) -> Extension:
    flags = [*BUILD["SET_FLAGS"][name], *(["-fopenmp"] if IS_STRICT else [])]
    return Extension(f"autodeploy.backends.cpu.lib{name}", [], extra_compile_args=flags, optional=not IS_STRICT)


setup(
    ext_modules=[kernel_library(name) for name in BUILD["kernel_sets"]()],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)

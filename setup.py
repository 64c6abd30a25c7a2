"""Builds the CPU kernels. All else about the package is in pyproject.toml."""

import runpy
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

BUILD = runpy.run_path("autodeploy/backends/cpu/build.py")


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


setup(
    ext_modules=[
        Extension(f"autodeploy.backends.cpu.lib{name}", [], extra_compile_args=BUILD["SET_FLAGS"][name], optional=True)
        for name in BUILD["kernel_sets"]()
    ],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)

"""Runs a module of TensorRT-LLM's source, or ours over it, with whatever needs NVIDIA's binaries stubbed.

    python -m tests.scripts.trtllm_source MODULE ARGUMENT...

Without AUTODEPLOY_TRTLLM_SOURCE nothing is stubbed, and the installed package runs.
"""

import importlib.abc
import importlib.machinery
import os
import re
import runpy
import sys
import time
import types
import warnings
from datetime import timedelta
from pathlib import Path

VARIABLE = "AUTODEPLOY_TRTLLM_SOURCE"

# Compiled, or of no use to the server and the bench.
LIBRARIES = """
    cuda cutlass flashinfer nvtx pynvml tensorrt triton_kernels xgrammar
    datasets etcd3 llist onnx onnx_graphsurgeon pandas soundfile torchvision
    tensorrt_llm.bindings tensorrt_llm.deep_ep tensorrt_llm.deep_gemm tensorrt_llm.flash_mla
""".split()  # noqa: SIM905
# TensorRT-LLM's own engine and model code, as patterns.
ENGINE = """
    tensorrt_llm._torch.models tensorrt_llm._torch.pyexecutor.llm_request tensorrt_llm._torch.pyexecutor.model_loader
    tensorrt_llm.runtime tensorrt_llm._mnnvl_utils tensorrt_llm.python_plugin
    tensorrt_llm.quantization.quantize_by_modelopt
    tensorrt_llm.models.(?!modeling_utils|automodel|generation_mixin|convert_utils)\\w+
""".split()  # noqa: SIM905


class Stub(type):
    """A class whose every attribute is another."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, stub(name))
        return getattr(cls, name)

    def __iter__(cls):
        return iter(())


def stub(name):
    def new(cls, *args, **kwargs):
        is_decorating = len(args) == 1 and not kwargs and isinstance(args[0], types.FunctionType)
        return args[0] if is_decorating else object.__new__(cls)

    members = {
        "__members__": {},
        "__get_pydantic_core_schema__": lambda *args: {"type": "any"},
        "__new__": new,
        "__init__": lambda self, *args, **kwargs: vars(self).update(kwargs),
        "__call__": lambda self, function: function,
        "__enter__": lambda self: self,
        "__exit__": lambda self, *exception: None,
    }
    return Stub(name, (), members)


class Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, stub(name))
        return getattr(self, name)


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(re.match(rf"({pattern})(\.|$)", name) for pattern in LIBRARIES + ENGINE):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        vars(module).update(MEMBERS.get(module.__name__, {}))


class DecodingConfig(types.SimpleNamespace):
    lookahead_decoding_config = medusa_choices = eagle_config = None


MEMBERS = {
    "tensorrt_llm.bindings.executor": {"DecodingConfig": DecodingConfig},
    "tensorrt": {"__version__": "10.14.1"},
    "tensorrt_llm.bindings": {"steady_clock_now": lambda: timedelta(seconds=time.monotonic())},
}


def use_source():
    if folder := os.environ.get(VARIABLE):
        os.environ["TRT_LLM_NO_LIB_INIT"] = "1"
        os.environ.setdefault("MPI4PY_LIBMPI", "libmpi.so.40")  # Its import makes a call that only Open MPI knows.
        os.environ["OMPI_MCA_ess_singleton_isolated"] = "1"  # noqa: SIM112
        import transformers  # noqa: F401  It must look for torchvision before the stub is there.

        warnings.filterwarnings("ignore", "Default value .* is not JSON serializable")  # It is a stub.
        sys.path += [folder, str(Path(folder, "site"))]
        sys.meta_path.insert(0, Stubs())


if __name__ == "__main__":
    use_source()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)

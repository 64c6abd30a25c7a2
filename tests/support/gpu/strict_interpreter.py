"""Makes Triton's interpreter compute as a GPU does, fail on overruns and races, and run faster.

`conftest.py` installs it where there is no GPU. Elsewhere, set TRITON_INTERPRET=1 first, and call `install()`.
"""

import functools
import weakref
from dataclasses import replace

import torch
import triton.language as tl
from triton.language import core  # noqa: F401 (see _patch_the_language_once)
from triton.runtime import interpreter

from autodeploy.backends.cuda.program import CudaProgram
from tests.support.gpu import strict_floats, strict_memory

_programs = weakref.WeakSet()


@functools.cache
def install():
    _patch_the_language_once()
    _skip_needless_work()
    _track_programs()
    strict_floats.install()
    strict_memory.install(_spare_tensors)


def _patch_the_language_once():
    """The interpreter would do so at each call of a jit function, for the modules that the function's globals name."""
    interpreter._patch_lang(install.__wrapped__)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())  # Triton 3.6's fails under NumPy 2.4.


def _skip_needless_work():
    """It looks for overflow in each integer op and ignores the answer, and builds a table to look up each type."""
    builder = interpreter.interpreter_builder
    look_up = interpreter._get_np_dtype
    known = {}
    builder.options = replace(builder.options, sanitize_overflow=False)

    def numpy_type(dtype):
        name = dtype.scalar.name
        if name not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_type


def _track_programs():
    create = CudaProgram.__new__

    def tracked(cls, *args, **kwargs):
        program = create(cls)
        _programs.add(program)
        return program

    CudaProgram.__new__ = tracked


def _spare_tensors():
    """All rows of padding share a block and a state slot, whose contents reach no request."""
    for program in _programs:
        for cache in getattr(program, "caches", ()):
            count = program.limits.num_layer_groups
            pages = slice(count * program.spare_block, count * (program.spare_block + 1))
            yield from (x[pages] for x in vars(cache).values() if torch.is_tensor(x))
        yield from (state[program.spare_slot] for state in getattr(program, "states", ()))

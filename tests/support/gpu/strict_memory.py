"""Checks of the loads and stores of Triton's interpreter: for bounds, and for races between programs."""

import gc
import threading
import weakref
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

faults = []  # All that were raised. The engine may catch one, and go on with a plainer kernel.


class KernelFault(Exception):
    """A kernel has read or written out of bounds, or two of its programs race."""


def _fail(message):
    faults.append(message)
    raise KernelFault(message)


def _span(tensor):
    """The addresses from a view's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + ((last + 1) * tensor.element_size() if tensor.numel() else 0))


class LiveStorages:
    """Bounds for a pointer that was read from a table, or otherwise cannot be traced to an argument."""

    def __init__(self):
        self._found = weakref.WeakSet()

    def hold(self, first, last):
        if not self._known_to_hold(first, last):
            tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
            self._found.update(x.untyped_storage() for x in tensors if x.is_cpu and torch._C._has_storage(x))
        return self._known_to_hold(first, last)

    def _known_to_hold(self, first, last):
        for storage in self._found:
            if storage.data_ptr() <= first and last < storage.data_ptr() + storage.nbytes():
                return True
        return False


class Access(NamedTuple):
    """One load or store of one program."""

    program: int
    atomics: int  # How many the program had done before.
    addresses: np.ndarray
    first: int
    last: int
    bits: np.ndarray | None  # What a store wrote.


class Launch:
    """Two programs race if one stores where the other loads, or stores something else, and no atomics order them."""

    def __init__(self, name):
        self.name = name
        self.loads = []
        self.stores = []
        self.atomics = Counter()

    def access(self, builder, kind, pointers, mask, values=None):
        active = np.broadcast_to(mask, pointers.data.shape).astype(bool, copy=False)
        addresses = pointers.data[active]
        if not addresses.size:
            return
        first = int(addresses.min())
        last = int(addresses.max()) + max(1, pointers.get_element_ty().primitive_bitwidth // 8) - 1
        where = f"{self.name}: {kind} out of bounds in program {builder.grid_idx}"
        span = getattr(pointers.dtype, "span", None)
        if span is None and not _live.hold(first, last):
            _fail(f"{where}: no one tensor holds {first:#x} to {last:#x}")
        if span is not None and (first not in span or last not in span):
            _fail(f"{where}: bytes {first - span.start} to {last - span.start} of a tensor of {len(span)}")
        x, y, z = builder.grid_idx
        _, ys, zs = builder.grid_dim
        program = (x * ys + y) * zs + z
        if kind == "load":
            self.loads.append(Access(program, self.atomics[program], addresses, first, last, None))
        elif kind == "store":
            bits = np.broadcast_to(values, active.shape)[active].view(f"u{values.itemsize}").astype(np.uint64)
            self.stores.append(Access(program, self.atomics[program], addresses, first, last, bits))
        else:
            self.atomics[program] += 1

    def races(self):
        """Each kind of race, with its addresses."""
        if not self.stores:
            return
        stores = self._table(self.stores)
        order = stores[0].argsort(kind="stable")
        stores = stores[:, order]
        bits = np.concatenate([store.bits for store in self.stores])[order]
        written = stores[0]
        yield "two stores", written[1:][_unordered(stores[:, :-1], stores[:, 1:]) & (bits[1:] != bits[:-1])]
        starts = written.searchsorted([load.first for load in self.loads])
        ends = written.searchsorted([load.last for load in self.loads], "right")
        near = [load for load, is_near in zip(self.loads, starts < ends, strict=True) if is_near]
        if near:
            loads = self._table(near)
            for index in (written.searchsorted(loads[0]), written.searchsorted(loads[0], "right") - 1):
                yield "a load and a store", loads[0][_unordered(loads, stores.take(index, axis=1, mode="clip"))]

    def _table(self, accesses):
        """Four rows: the address, the program, whether an atomic came before, and whether one came after."""
        facts = np.array([(x.program, x.atomics > 0, x.atomics < self.atomics[x.program]) for x in accesses])
        addresses = np.concatenate([x.addresses for x in accesses]).astype(np.int64)
        return np.vstack([addresses, facts.T.repeat([len(x.addresses) for x in accesses], axis=1)])


def _unordered(one, other):
    """The interpreter runs programs in turn, so the lower must have released, and the higher acquired."""
    ordered = np.where(one[1] < other[1], one[3] & other[2], other[3] & one[2])
    return (one[0] == other[0]) & (one[1] != other[1]) & (ordered == 0)


_live = LiveStorages()


def install(spare_tensors):
    """`spare_tensors()` gives the memory in which programs may race."""
    originals = dict(vars(InterpreterBuilder))
    run = GridExecutor.__call__
    convert = interpreter._implicit_cvt
    launch = None
    one_at_a_time = threading.Lock()

    def checked_run(executor, *args, **kwargs):
        nonlocal launch
        with one_at_a_time:
            launch = Launch(executor.fn.__name__)
            run(executor, *args, **kwargs)
            races = list(launch.races())
            launch = None
        for kind, addresses in races:
            for span in map(_span, spare_tensors()) if addresses.size else ():
                addresses = addresses[(addresses < span.start) | (addresses >= span.stop)]
            if addresses.size:
                names = [*zip(executor.arg_names, args, strict=False), *kwargs.items()]
                names = [name for name, x in names if torch.is_tensor(x) and int(addresses[0]) in _span(x)]
                _fail(f"{executor.fn.__name__}: a race between {kind} of different programs, in {names}")

    def traced_argument(argument):
        """Each argument gets a pointer type of its own, which the interpreter hands on to the pointers made from it."""
        converted = convert(argument)
        if torch.is_tensor(argument):
            converted.handle.dtype = tl.pointer_type(converted.dtype.element_ty)
            converted.handle.dtype.span = _span(argument)
        return converted

    def create_select(builder, condition, one, other):
        result = originals["create_select"](builder, condition, one, other)
        if one.dtype.is_ptr() and one.dtype is not other.dtype:
            return TensorHandle(result.data, tl.pointer_type(one.dtype.element_ty))
        return result

    def create_masked_load(builder, pointers, mask, *args, **kwargs):
        launch.access(builder, "load", pointers, mask.data)
        return originals["create_masked_load"](builder, pointers, mask, *args, **kwargs)

    def create_masked_store(builder, pointers, values, mask, *args, **kwargs):
        launch.access(builder, "store", pointers, mask.data, values.data)
        return originals["create_masked_store"](builder, pointers, values, mask, *args, **kwargs)

    def create_atomic_rmw(builder, op, pointers, values, mask, *args):
        launch.access(builder, "atomic", pointers, mask.data)
        return originals["create_atomic_rmw"](builder, op, pointers, values, mask, *args)

    def create_atomic_cas(builder, pointers, *args):
        launch.access(builder, "atomic", pointers, True)
        return originals["create_atomic_cas"](builder, pointers, *args)

    GridExecutor.__call__ = checked_run
    interpreter._implicit_cvt = traced_argument
    for method in (create_select, create_masked_load, create_masked_store, create_atomic_rmw, create_atomic_cas):
        setattr(InterpreterBuilder, method.__name__, method)

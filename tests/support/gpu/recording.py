"""What a CUDA graph is, without a GPU: a list of launches and PyTorch ops, with their operands' addresses frozen.

A replay runs no other Python, so a value that was read on the host, or a tensor that was replaced, stays as captured.
"""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

aten = torch.ops.aten
_WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal}
_ALLOCATIONS = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided}


def _refuse(*_):
    raise RuntimeError("operation not permitted when stream is capturing")


def _storages(values):
    return {x.untyped_storage().data_ptr() for x in tree_leaves(values) if torch.is_tensor(x)}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in _WAITS:
            _refuse()
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function.overloadpacket in _ALLOCATIONS:
            return result.zero_()  # No kernel fills it during the capture, and an op may take it for indices.

        def again():
            for recorded, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if torch.is_tensor(new) and new is not recorded:
                    recorded.copy_(new)

        is_view = not function._schema.is_mutable and _storages(result) <= _storages((args, kwargs))
        if not is_view:
            self.calls.append(again)
        return result


def record(function):
    """Records the launches and ops of a function, and returns a function that replays them."""

    def launch(kernel, *args, **kwargs):
        recorder.calls.append(lambda: kernel.run(*args, **kwargs))

    with (
        mock.patch.object(InterpretedFunction, "run", launch),
        mock.patch.object(torch.Tensor, "tolist", _refuse),
        _Recorder() as recorder,
    ):
        function()

    def replay():
        for call in recorder.calls:
            call()

    return replay

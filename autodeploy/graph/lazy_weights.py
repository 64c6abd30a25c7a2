"""Runs a module that does not hold its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from autodeploy.graph.state_functions import with_pytorch_state_functions


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


@contextmanager
def _substituted(model: nn.Module, make: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Swaps each entry of the state dict for `make(name, entry)`, and widens the other buffers. Ties are kept."""
    names = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    tables: list[dict[str, Any]] = [
        table for module in model.modules() for table in (module._parameters, module._buffers)
    ]
    originals = [dict(table) for table in tables]
    made: dict[int, Tensor] = {}
    try:
        for table in tables:
            for key, tensor in table.items():
                if tensor is not None:
                    if id(tensor) not in made:
                        name = names.get(id(tensor))
                        made[id(tensor)] = make(name, tensor) if name else tensor.to(_widened(tensor.dtype), copy=True)
                    table[key] = made[id(tensor)]
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)


@contextmanager
def with_placeholders(model: nn.Module) -> Iterator[dict[int, str]]:
    """Every weight is float32 on the CPU and takes no memory. Yields the weights' names, by the placeholders' ids.

    On the meta device, tracing would lose the values of the constants that the model makes as it runs.
    """
    names = {}

    def placeholder(name: str, tensor: Tensor) -> Tensor:
        hollow = torch.zeros((), dtype=_widened(tensor.dtype)).expand(tensor.shape)
        hollow = nn.Parameter(hollow, requires_grad=False) if isinstance(tensor, nn.Parameter) else hollow
        names[id(hollow)] = name
        return hollow

    with _substituted(model, placeholder):
        yield names


class _Streamed(Tensor):
    """A weight that is read anew for each op that uses it."""

    read: Callable[[], Tensor]
    _is_param: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.read().to(weight.dtype), (args, kwargs or {}))
        return function(*args, **kwargs)


@contextmanager
def with_streamed_weights(
    model: nn.Module, read: Callable[[str], Tensor], device: torch.device | str = "cpu"
) -> Iterator[None]:
    """The module computes in float32 with its real weights, which are in memory only while they are used.

    `read` gives them on `device`.
    """

    @lru_cache(maxsize=2)
    def read_experts(name: str) -> Tensor:
        """A layer's experts are two tensors, which a loop may index once for each expert.

        They are copied, because a file aligns them to 8 bytes and the grouped product of torch 2.10 needs 16.
        """
        return read(name).to(torch.float32, copy=True)

    def streamed(name: str, tensor: Tensor) -> Tensor:
        weight = Tensor._make_wrapper_subclass(
            _Streamed, tensor.shape, dtype=_widened(tensor.dtype), device=torch.device(device)
        )
        weight.read = lambda: (read_experts if tensor.ndim == 3 and tensor.is_floating_point() else read)(name)
        weight._is_param = isinstance(tensor, nn.Parameter)  # Conversions of checkpoints look parameters up.
        return weight

    with _substituted(model, streamed), with_pytorch_state_functions(model), torch.no_grad():
        yield

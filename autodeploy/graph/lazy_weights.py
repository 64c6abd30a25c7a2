"""Runs a module that does not hold its weights: with placeholders to trace it, or with streamed weights to compute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from autodeploy.graph.state_functions import with_pytorch_state_functions


def _compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


@contextmanager
def _substituted(model: nn.Module, make: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Swaps each entry of the state dict for `make(name, entry)`, and each other buffer for a float32 copy.

    Tied weights stay tied, under the first of their names.
    """
    names = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    substitutes: dict[int, Tensor] = {}

    def substitute_for(tensor: Tensor) -> Tensor:
        key = id(tensor)
        if key in substitutes:
            return substitutes[key]
        if key in names:
            substitutes[key] = make(names[key], tensor)
        else:
            substitutes[key] = tensor.to(_compute_dtype(tensor.dtype), copy=True)
        return substitutes[key]

    tables: list[dict[str, Any]] = []
    for module in model.modules():
        tables += [module._parameters, module._buffers]
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            for key, tensor in table.items():
                if tensor is not None:
                    table[key] = substitute_for(tensor)
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)


@contextmanager
def with_placeholders(model: nn.Module) -> Iterator[dict[int, str]]:
    """Makes every weight a placeholder: float32 zeros on the CPU that take no memory.

    On the meta device, tracing would lose the values of the constants that the model makes as it runs.

    Yields:
        The name of each weight, by the `id` of its placeholder.
    """
    names = {}

    def make_placeholder(name: str, tensor: Tensor) -> Tensor:
        placeholder = torch.zeros((), dtype=_compute_dtype(tensor.dtype)).expand(tensor.shape)
        if isinstance(tensor, nn.Parameter):
            placeholder = nn.Parameter(placeholder, requires_grad=False)
        names[id(placeholder)] = name
        return placeholder

    with _substituted(model, make_placeholder):
        yield names


class _StreamedWeight(Tensor):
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
    """Lets a module compute in float32 with its real weights, each of which is in memory only while it is used.

    Args:
        model: The module. It need not hold weights.
        read: Returns a weight by its name in the state dict, on `device`.
        device: Where the module computes.
    """

    @lru_cache(maxsize=2)
    def read_experts(name: str) -> Tensor:
        """Keeps the two tensors of a layer's experts, which a loop may index once for each expert.

        They are copied, because a file aligns them to 8 bytes and the grouped matmul of torch 2.10 needs 16.
        """
        return read(name).to(torch.float32, copy=True)

    def make_streamed(name: str, tensor: Tensor) -> Tensor:
        weight = Tensor._make_wrapper_subclass(
            _StreamedWeight, tensor.shape, dtype=_compute_dtype(tensor.dtype), device=torch.device(device)
        )
        if tensor.ndim == 3 and tensor.is_floating_point():
            weight.read = partial(read_experts, name)
        else:
            weight.read = partial(read, name)
        weight._is_param = isinstance(tensor, nn.Parameter)  # Conversions of checkpoints look parameters up.
        return weight

    with _substituted(model, make_streamed), with_pytorch_state_functions(model), torch.no_grad():
        yield

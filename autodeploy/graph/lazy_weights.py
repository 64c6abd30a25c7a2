"""Runs a module that does not hold its weights: with placeholders to trace it, or with streamed weights to compute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.backends.mkldnn
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from autodeploy.graph.state_functions import with_pytorch_state_functions
from autodeploy.quantization.quantized_weight import QuantizedWeight, as_weight
from autodeploy.quantization.weight_kernels import WeightKernels

Weight = Tensor | QuantizedWeight
_WIDENED_AT_ONCE = 2**21  # Weights. In float32 they then stay in a CPU's cache.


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
    # Dynamic RoPE notes the length that its buffers were computed for, so that note goes back with them.
    rope_lengths = {module: _rope_lengths(module) for module in model.modules() if _rope_lengths(module)}
    try:
        for table in tables:
            for key, tensor in table.items():
                if tensor is not None:
                    table[key] = substitute_for(tensor)
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)
        for module, lengths in rope_lengths.items():
            for name in _rope_lengths(module):
                delattr(module, name)
            vars(module).update(lengths)


def _rope_lengths(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name.endswith("max_seq_len_cached")}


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
    """A weight that is read anew for each op that uses it. Matmuls and lookups convert only a few rows at a time."""

    read: Callable[[], Weight]
    before_matmul: Callable[[Tensor], None] | None
    kernels: WeightKernels
    _is_param: bool

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            is_plain = not kwargs and len(args) > 1 and not isinstance(args[0], cls)
            if is_plain and isinstance(args[1], cls) and args[1].ndim == 2 and function is functional.linear:
                return args[1]._linear(args[0], *args[2:])
            if function is functional.embedding and isinstance(args[1], cls) and kwargs.get("max_norm") is None:
                return args[1]._look_up(args[0])
            if function is torch.addmm and len(args) == 3 and isinstance(args[2], cls):  # GPT-2's `Conv1D`.
                args[2]._announce(args[1])
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(
            cls, lambda weight: as_weight(weight.read()).to(weight.dtype), (args, kwargs or {})
        )
        return function(*args, **kwargs)

    def _announce(self, x: Tensor) -> None:
        if self.before_matmul:
            self.before_matmul(x)

    def _read_by_rows(self) -> Weight:
        """Returns the weight in a form whose first axis is the module's."""
        weight = self.read()
        if isinstance(weight, QuantizedWeight) and weight.transposed:
            return weight.weight()
        return weight

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        self._announce(x)
        weight = self._read_by_rows()
        if isinstance(weight, QuantizedWeight) and weight.input_scales is not None:
            x = x * weight.input_scales
            weight = replace(weight, input_scales=None)
        height, depth = weight.shape
        out = None
        multiply: Any = self.kernels.multiply if isinstance(weight, Tensor) else self.kernels.multiply_quantized
        if multiply and height * depth > _WIDENED_AT_ONCE and x.numel():
            out = multiply(x.reshape(-1, depth), weight)
        if out is None:
            out = self._multiply_by_rows(x, weight)
        out = out.view(*x.shape[:-1], height)
        if bias is not None:
            out += bias
        return out

    def _multiply_by_rows(self, x: Tensor, weight: Weight) -> Tensor:
        height, depth = weight.shape
        rows_at_once = max(1, _WIDENED_AT_ONCE // max(1, depth))
        out = x.new_empty(*x.shape[:-1], height)
        # PyTorch's default, MKL, has under half of oneDNN's speed on AMD's CPUs. oneDNN takes a moment for each shape.
        if height > rows_at_once and x.is_cpu and x.numel() and torch.backends.mkldnn.is_available():
            x = x.reshape(-1, depth).to_mkldnn()
        for start in range(0, height, rows_at_once):
            stop = start + rows_at_once
            rows = weight[start:stop] if isinstance(weight, Tensor) else weight.rows(start, stop).dequantize()
            part = functional.linear(x, rows.to(self.dtype).contiguous()).to_dense()
            out[..., start:stop] = part.view(*out.shape[:-1], len(rows))
        return out

    def _look_up(self, ids: Tensor) -> Tensor:
        weight = self._read_by_rows()
        if isinstance(weight, Tensor):
            return functional.embedding(ids, weight).to(self.dtype)
        return weight.select(0, ids.flatten()).dequantize().view(*ids.shape, -1)


@contextmanager
def with_streamed_weights(
    model: nn.Module,
    read: Callable[[str], Weight],
    device: torch.device | str = "cpu",
    before_matmul: Callable[[str, Tensor], None] | None = None,
    kernels: WeightKernels | None = None,
) -> Iterator[None]:
    """Lets a module compute in float32 with its real weights, each of which is in memory only while it is used.

    Args:
        model: The module. It need not hold weights.
        read: Returns a weight by its name in the state dict, on `device`.
        device: Where the module computes.
        before_matmul: Is given the name and the input of each linear layer's weight, before that is read.
        kernels: What linear layers use in place of PyTorch's ops.
    """

    @lru_cache(maxsize=2)
    def read_experts(name: str) -> Tensor:
        """Keeps the two tensors of a layer's experts, which a loop may index once for each expert.

        They are copied, because a file aligns them to 8 bytes and the grouped matmul of torch 2.10 needs 16.
        """
        return as_weight(read(name)).to(torch.float32, copy=True)

    def make_streamed(name: str, tensor: Tensor) -> Tensor:
        weight = Tensor._make_wrapper_subclass(
            _StreamedWeight, tensor.shape, dtype=_compute_dtype(tensor.dtype), device=torch.device(device)
        )
        if tensor.ndim == 3 and tensor.is_floating_point():
            weight.read = partial(read_experts, name)
        else:
            weight.read = partial(read, name)
        weight.before_matmul = partial(before_matmul, name) if before_matmul else None
        weight.kernels = kernels or WeightKernels()
        weight._is_param = isinstance(tensor, nn.Parameter)  # Conversions of checkpoints look parameters up.
        return weight

    with _substituted(model, make_streamed), with_pytorch_state_functions(model), torch.no_grad():
        yield

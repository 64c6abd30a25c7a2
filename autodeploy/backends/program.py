"""`Program`, the interface through which the engine runs a model on any backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy

from autodeploy.core.layer_groups import LayerGroups
from autodeploy.core.packed_matrix import PackedMatrix
from autodeploy.core.step_input import StepInput
from autodeploy.core.values import Values
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.backends.plan_weights import WeightReader
    from autodeploy.ops.lora import Adapter
    from autodeploy.plan import Node

ALIGNMENT = 32  # Kernels take blocks, and cached values, in multiples of this.

# Is called with an op that has just run, and with a function that gives one of its operands by name.
Observer = Callable[["Node", Callable[[str], "Tensor"]], None]


def aligned(size: int, to: int = ALIGNMENT) -> int:
    """Rounds `size` up to a multiple of `to`."""
    return -(-size // to) * to


@dataclass(frozen=True)
class StepLimits:
    """The largest step that a program must take, and the size of its KV cache."""

    max_tokens: int
    max_sequences: int
    max_logit_rows: int
    max_seq_len: int
    num_blocks: int
    block_size: int
    max_adapters: int = field(default=0, kw_only=True)  # Their slots count from 1.
    extra_states: int = field(default=0, kw_only=True)  # Slots of recurrent state beyond one for each sequence.
    layer_groups: LayerGroups | None = field(default=None, kw_only=True)

    @property
    def num_layer_groups(self) -> int:
        return self.layer_groups.count if self.layer_groups else 1

    def longest_sequence(self, num_blocks: int) -> int:
        """Returns the most tokens that one sequence can have in a KV cache of so many blocks."""
        if self.layer_groups:
            num_blocks = self.layer_groups.most_blocks(num_blocks, self.block_size)
        return num_blocks * self.block_size

    @property
    def num_state_slots(self) -> int:
        return self.max_sequences + self.extra_states


@dataclass(frozen=True)
class Limits(StepLimits):
    """All the sizes that a program is loaded with."""

    cache_dtype: torch.dtype
    threads: int = 1
    max_batch_size: int = 0  # The option, which bounds the CUDA graphs. Verification may need more `max_sequences`.

    @property
    def blocks_per_sequence(self) -> int:
        return self.max_seq_len // self.block_size + 2  # Verification gives even the shortest sequence two.


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    """Returns the dtype that rounds most. Scaled integers count as the float that keeps as many bits."""
    equivalents = {torch.int8: torch.bfloat16, torch.int16: torch.float16}
    floats = [equivalents.get(dtype, dtype) for dtype in dtypes]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps)


@dataclass(frozen=True)
class LogitKernels:
    """The kernels that the sampler calls besides `Program.sample`."""

    penalize: Callable[[Tensor, Tensor, Tensor, int], None]
    mask: Callable[[Tensor, Tensor, Tensor], None]
    score: Callable[[Tensor, Tensor, Tensor, int], Tensor]
    cut_offs: Callable[[Tensor, Tensor], Tensor]

    @classmethod
    def defined(cls) -> LogitKernels:
        """Returns their PyTorch definitions."""
        from autodeploy.ops import logits, sampling

        return cls(logits.penalize, logits.mask, logits.score, sampling.cut_offs)


class Program(ABC):
    """A model that is ready to run on a device, with its weights loaded and its KV cache in place.

    The methods from `active` on let the engine work with the device without knowing which it is. Their defaults are
    right for a CPU.
    """

    device: torch.device
    kernels: str  # The name of the set of kernels that runs.
    precision: torch.dtype  # The narrowest type that a computed value passes through.
    weight_bytes: int
    pytorch_ops: Counter[str]  # The ops of a step that have no kernel, with their counts.
    packed_matrices: Mapping[str, PackedMatrix] = {}  # Its weights, if a later start can take them as they are.
    # The matrices that a program on the same device can use in place of copies, if its weights have the same names.
    shared_weights: Mapping[str, Any] = {}
    # If its plan gives hidden states: a row for each token of the last step, and then rows that mean nothing.
    hidden_states: Tensor
    gives_arrays = False  # Whether its logits are NumPy arrays, which `sample` takes too, with arrays of settings.

    @cached_property
    def logit_kernels(self) -> LogitKernels:
        """The sampler's other kernels."""
        return LogitKernels.defined()

    @abstractmethod
    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        """Runs the model on one step.

        Args:
            step: The tokens, and where their keys and values go.
            sampled: The tokens that the step's negative ids stand for.
            exact: Keeps matmuls with quantized weights from rounding their inputs to 8 bits, as they may when
                serving. Verification asks for this.
            observer: Makes the step run op by op, and is called after each op.

        Returns:
            Float32 logits for the step's `logit_rows`, valid until the next call. They may be edited in place.
        """

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        """Draws a token for each row of logits, as `ops.sampling.sample` does. `settings` lies on the host."""

    @abstractmethod
    def profile(self, step: StepInput) -> dict[str, float]:
        """Runs a step, and returns the seconds spent in each op."""

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        """Puts a LoRA adapter in a slot, in place of what that held. Only graph mode takes adapters."""
        raise NotImplementedError

    def write_weights(self, names: Collection[str], read: WeightReader) -> None:
        """Overwrites these weights with what `read` gives. They must include all that are fused with any of them."""
        raise NotImplementedError

    def sleep(self, keeps_weights: bool) -> None:
        """Frees the KV cache and the states, and moves the weights to the host or frees them. It may be repeated."""
        raise NotImplementedError

    def wake_up(self, with_cache: bool) -> None:  # noqa: B027
        """Allocates what `sleep` has freed, if that is needed. Weights that were not kept must then be written."""

    def forget(self, state_slot: int) -> None:  # noqa: B027
        """Frees what the program keeps for the sequence in this slot, which has ended."""

    def fault(self, state_slot: int) -> Exception | None:
        """Returns the error that made the logits of the sequence in this slot NaN, if the program knows it."""
        return None

    def active(self) -> AbstractContextManager[object]:
        """Makes the program's device the thread's current one. `logit_kernels` must be called inside this."""
        return nullcontext()

    def as_tensor(self, values: Values) -> Tensor:
        """Returns what `forward` has given as a tensor, without a copy. Call it on the thread that will use that."""
        return cast("Tensor", values)

    def host_buffer(self, num_bytes: int) -> Tensor:
        """Allocates bytes that `upload` sends with no copy on the host. Write them again only after a later `fence`."""
        return torch.empty(num_bytes, dtype=torch.uint8)

    def upload(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on the device. The host does not wait for the copy."""
        return tensor

    def upload_table(self, values: array[Any], columns: int) -> Tensor:
        """Uploads a table whose rows lie one after another in `values`."""
        return self.upload(as_table(values, columns))

    def upload_indices(self, values: array[int], columns: int = 1) -> Tensor:
        """Uploads a table that nobody edits, unless the last one of its width was the same. One column gives a vector.

        Which rows a step masks or scores seldom changes from one step to the next.
        """
        last_values, table = self._last_indices.get(columns, (None, None))
        if table is None or values != last_values:
            table = self.upload_table(values, columns).squeeze(1)
            self._last_indices[columns] = values, table
        return table

    @cached_property
    def _last_indices(self) -> dict[int, tuple[array[int], Tensor]]:
        return {}

    def download(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on the host. Its values are there once a later `fence` has been waited for."""
        return tensor

    def fence(self) -> Callable[[], None]:
        """Returns a function that waits for the work that has been queued so far."""
        return lambda: None

    def close(self) -> None:  # noqa: B027
        """Frees the memory that dropping the program would not."""


def as_table(values: array[Any], columns: int) -> Tensor:
    """Views an array of int32 or float32 as a tensor. That is many times faster than `torch.tensor` on a list."""
    return torch.from_numpy(numpy.asarray(values).reshape(-1, columns))


def fill_in_sampled(token_ids: Tensor, sampled: Tensor) -> Tensor:
    """Replaces each id -1 - i by the i-th token that the step before has sampled."""
    rows = (-1 - token_ids).clamp(min=0)
    tokens = sampled[rows].clamp(min=0)  # A failed row's -1 becomes a valid id, whose result is thrown away.
    return torch.where(token_ids < 0, tokens, token_ids)

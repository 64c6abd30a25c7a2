"""Runs the unmodified module, one sequence after another, each with a cache of the module's own making."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from autodeploy.backends.plan_weights import WeightReader
from autodeploy.backends.program import Observer, Program
from autodeploy.core.module_call import ModuleCall, RunModuleCall
from autodeploy.core.step_input import StepInput
from autodeploy.errors import as_request_error
from autodeploy.ops import sampling
from autodeploy.quantization.quantized_weight import as_weight

Attributes = dict[nn.Module, dict[str, Any]]


@dataclass(frozen=True)
class CacheStrategy:
    """How the module's own cache can be used. Verification finds the best strategy that gives right results."""

    use_cache: bool = True
    takes_chunks: bool = True  # Its cache can be continued by several tokens at once.
    needs_explicit_inputs: bool = False  # As in `ModuleCall`.
    is_causal: bool = True  # Otherwise each row of logits takes a pass that ends at its token.


@dataclass
class _Sequence:
    """What is kept of one sequence between steps."""

    token_ids: list[int] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    cache: Any = None
    num_cached: int = 0
    attributes: Attributes = field(default_factory=dict)  # What the module left on itself for this sequence.
    error: Exception | None = None


class ModuleProgram(Program):
    """The program of transformers mode: it calls the model's own module once for each sequence of a step."""

    def __init__(
        self,
        module: nn.Module,
        run: RunModuleCall,
        device: torch.device,
        dtype: torch.dtype,
        restarts: Sequence[int] = (),
    ) -> None:
        """Wraps a loaded module, and calls it once to learn the width of its logits.

        Args:
            module: The model, on `device`.
            run: Makes one forward call.
            device: Where the module is.
            dtype: The type that it computes in.
            restarts: Lengths at which the cache starts again: one that was made within such a length does not hold
                beyond it.
        """
        self.module = module
        self.run = run
        self.restarts = restarts
        self.cache_strategy = CacheStrategy()
        self.device = device
        self.kernels = "pytorch"
        self.precision = dtype
        self.pytorch_ops = Counter()
        self.weight_bytes = sum(weight.nbytes for weight in module.parameters())
        self._slots: dict[int, _Sequence] = {}
        self._freed_shapes: dict[str, torch.Size] = {}  # Of the parameters that `sleep` has freed.
        self._initial_attributes: Attributes = {part: dict(vars(part)) for part in module.modules()}
        self.width = self.whole_pass([0, 0]).shape[-1]

    def with_strategy(self, strategy: CacheStrategy) -> Self:
        """A program for the same module that uses this cache strategy, and holds no sequence yet."""
        program = copy.copy(self)
        program.cache_strategy = strategy
        program._slots = {}
        return program

    def whole_pass(self, token_ids: list[int]) -> Tensor:
        """The logits of every token, with no cache."""
        return self._call(_Sequence(token_ids), 0, len(token_ids), len(token_ids), use_cache=False)

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        return self._forward(step, sampled, self._advance_or_fail)

    def forward_or_raise(self, step: StepInput) -> Tensor:
        """As `forward`, but a fault of the module is raised, for verification to see."""
        return self._forward(step, None, self._advance)

    def _forward(self, step: StepInput, sampled: Tensor | None, advance: Callable[[_Sequence, int], Tensor]) -> Tensor:
        if step.wants_hidden:
            return self._hidden(step)
        known = []
        if sampled is not None:
            known = sampled.clamp(min=0).tolist()
        token_ids = [token if token >= 0 else known[-1 - token] for token in step.token_ids]
        rows = [torch.empty(0, self.width, device=self.device)]
        for index, (first, last) in enumerate(pairwise(step.query_starts)):
            start = step.context_lengths[index] - (last - first)
            if start == 0:
                inputs = {name: self._to_device(value) for name, value in step.module_inputs.get(index, {}).items()}
                if first < len(step.token_types):
                    inputs["token_type_ids"] = torch.tensor([step.token_types[first:last]], device=self.device)
                self._slots[step.state_slots[index]] = _Sequence(inputs=inputs)
            sequence = self._slots[step.state_slots[index]]
            sequence.token_ids[start:] = token_ids[first:last]
            wanted = [row for row in step.logit_rows if first <= row < last]  # They follow one another.
            num_logits = last - wanted[0] if wanted else 0
            rows.append(advance(sequence, num_logits)[: len(wanted)])
        return torch.cat(rows)

    def _hidden(self, step: StepInput) -> Tensor:
        """Runs a step, and returns the inputs of the output head in place of the logits."""
        seen = list[Tensor]()
        head: Any = self.module.get_output_embeddings()  # type: ignore[operator]

        def run_to_head(module: nn.Module, call: ModuleCall) -> tuple[Tensor, Any]:
            with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
                _, cache = self.run(module, call)
            return seen.pop(), cache

        headless = copy.copy(self)  # It shares the sequences.
        headless.run = run_to_head
        headless.width = head.in_features
        return headless.forward(replace(step, wants_hidden=False))

    def _to_device(self, value: Tensor) -> Tensor:
        if value.is_floating_point():
            return value.to(self.device, self.precision)
        return value.to(self.device)

    def _advance_or_fail(self, sequence: _Sequence, num_logits: int) -> Tensor:
        """As `_advance`, but a call that crashes is tried again with a new cache.

        If that fails too, logits of NaN end this request and no other.
        """
        while sequence.error is None:
            had_cache = sequence.cache is not None
            try:
                return self._advance(sequence, num_logits)
            except Exception as error:
                sequence.cache = None
                if not had_cache:
                    sequence.error = as_request_error(error.with_traceback(None), "The model's own code")
        return torch.full((num_logits, self.width), torch.nan, device=self.device)

    def _advance(self, sequence: _Sequence, num_logits: int) -> Tensor:
        """Runs the module on a sequence's new tokens, and returns the logits of the last `num_logits`."""
        strategy = self.cache_strategy
        stop = len(sequence.token_ids)
        if not num_logits and not (strategy.use_cache and strategy.takes_chunks):
            return torch.empty(0, self.width, device=self.device)  # The tokens wait for the rest of the prompt.
        if not strategy.is_causal:
            ends = range(stop - num_logits + 1, stop + 1)
            return torch.cat([self._call(sequence, 0, end, 1, use_cache=False) for end in ends])
        start = sequence.num_cached if self._can_continue(sequence, num_logits) else 0
        # Only the module knows the positions that follow an image.
        use_cache = strategy.use_cache and not (strategy.needs_explicit_inputs and sequence.inputs)
        return self._call(sequence, start, stop, num_logits, use_cache)

    def _can_continue(self, sequence: _Sequence, num_logits: int) -> bool:
        """Whether the sequence's cache can take its new tokens. Otherwise it is computed again from position 0."""
        start = sequence.num_cached
        stop = len(sequence.token_ids)
        return (
            sequence.cache is not None
            and start <= stop - max(num_logits, 1)  # Tokens that were rolled back cannot leave a cache.
            and (self.cache_strategy.takes_chunks or stop - start == 1)
            and not any(start <= length < stop for length in self.restarts)
        )

    def _call(self, sequence: _Sequence, start: int, stop: int, num_logits: int, use_cache: bool) -> Tensor:
        """Calls the module once, on the tokens from `start` to `stop`."""
        ids = torch.tensor([sequence.token_ids[start:stop]], device=self.device)
        call = ModuleCall(ids, max(num_logits, 1), use_cache, is_guided=self.cache_strategy.needs_explicit_inputs)
        if start:
            call.cache = sequence.cache
            call.start = start
            for part, attributes in sequence.attributes.items():
                vars(part).update(attributes)
        else:
            call.inputs = sequence.inputs
            sequence.cache = None
        try:
            with torch.no_grad():
                logits, sequence.cache = self.run(self.module, call)
        finally:
            sequence.num_cached = stop
            sequence.attributes = self.take_attributes()
        return logits[0, logits.shape[1] - num_logits :].float()

    def take_attributes(self) -> Attributes:
        """Removes and returns the tensors that a call has left on the module.

        Some modules keep a sequence's state on themselves. The next sequence must not find it there.
        """
        taken = {}
        for part, initial in self._initial_attributes.items():
            if any(value is not initial.get(name) and torch.is_tensor(value) for name, value in vars(part).items()):
                taken[part] = dict(vars(part))
                vars(part).clear()
                vars(part).update(initial)
        return taken

    def cache_bytes(self, length: int) -> int:
        """Measures the memory that a sequence of this length holds between steps."""
        sequence = _Sequence([0] * length)
        self._advance(sequence, 1)
        if sequence.cache is None:
            return 0
        held = [sequence.cache, [list(attributes.values()) for attributes in sequence.attributes.values()]]
        return _bytes_in(held, {id(weight) for weight in (*self.module.parameters(), *self.module.buffers())})

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        if settings is None:
            return sampling.sample(logits, None)
        by_rank = bool(((settings[:, 1] > 0) | (settings[:, 2] < 1)).any())
        chunks = zip(logits.split(16), self.upload(settings).split(16), strict=True)  # A sort takes much memory.
        return torch.cat([sampling.sample(rows, row_settings, by_rank) for rows, row_settings in chunks])

    def profile(self, step: StepInput) -> dict[str, float]:
        start = time.perf_counter()
        self.forward(step).cpu()
        return {type(self.module).__name__: time.perf_counter() - start}

    def write_weights(self, names: Collection[str], read: WeightReader) -> None:
        state_dict = self.module.state_dict()
        for name in names:
            state_dict[name].copy_(as_weight(read(name)))

    def sleep(self, keeps_weights: bool) -> None:
        for name, weight in self.module.named_parameters():
            if keeps_weights:
                weight.data = weight.data.cpu()
            else:
                self._freed_shapes.setdefault(name, weight.shape)
                weight.data = weight.new_empty(0)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def wake_up(self, with_cache: bool) -> None:
        for name, weight in self.module.named_parameters():
            if name in self._freed_shapes:
                weight.data = weight.new_empty(self._freed_shapes[name], device=self.device)
                del self._freed_shapes[name]
            else:
                weight.data = weight.data.to(self.device)

    def forget(self, state_slot: int) -> None:
        self._slots.pop(state_slot, None)

    def fault(self, state_slot: int) -> Exception | None:
        return self._slots.get(state_slot, _Sequence()).error

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def close(self) -> None:
        self._slots = {}
        self._initial_attributes = {}
        del self.module
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def _bytes_in(value: Any, seen: set[int]) -> int:
    """The size of the tensors that can be reached from a value, without modules and without the ids in `seen`."""
    if id(value) in seen or isinstance(value, nn.Module | type):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    parts = value
    if not isinstance(value, list | tuple | dict):
        parts = getattr(value, "__dict__", ())
    if isinstance(parts, dict):
        parts = parts.values()
    return sum(_bytes_in(part, seen) for part in parts)

"""Runs the unmodified module, one sequence after another, each with a cache of the module's own making."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from autodeploy.backends.program import Observer, Program
from autodeploy.core.module_call import ModuleCall, RunModuleCall
from autodeploy.core.step_input import StepInput
from autodeploy.errors import as_request_error
from autodeploy.ops import sampling

Attributes = dict[nn.Module, dict[str, Any]]


@dataclass(frozen=True)
class CacheStrategy:
    """How far the module can be relied on. Verification finds out."""

    use_cache: bool = True
    takes_chunks: bool = True  # Its cache can be continued by several tokens at once.
    needs_explicit_inputs: bool = False
    is_causal: bool = True  # Otherwise each row of logits takes a pass that ends at its token.


@dataclass
class _Slot:
    token_ids: list[int] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    cache: Any = None
    num_cached: int = 0
    attributes: Attributes = field(default_factory=dict)  # What the module left on itself for this sequence.
    error: Exception | None = None


class ModuleProgram(Program):
    def __init__(
        self,
        module: nn.Module,
        run: RunModuleCall,
        device: torch.device,
        dtype: torch.dtype,
        restarts: Sequence[int] = (),
    ) -> None:
        """A cache that was made within one of the lengths in `restarts` does not hold beyond it."""
        self.module = module
        self.run = run
        self.restarts = restarts
        self.cache_strategy = CacheStrategy()
        self.device = device
        self.kernels = "pytorch"
        self.precision = dtype
        self.pytorch_ops = Counter()
        self.weight_bytes = sum(weight.nbytes for weight in module.parameters())
        self._slots: dict[int, _Slot] = {}
        self._pristine: Attributes = {part: dict(vars(part)) for part in module.modules()}
        self.width = self.whole_pass([0, 0]).shape[-1]

    def with_strategy(self, strategy: CacheStrategy) -> Self:
        """A program for the same module that calls it in this way, and holds no sequence yet."""
        program = copy.copy(self)
        program.cache_strategy = strategy
        program._slots = {}
        return program

    def whole_pass(self, token_ids: list[int]) -> Tensor:
        """The logits of every token, with no cache."""
        return self._call(_Slot(token_ids), 0, len(token_ids), len(token_ids), use_cache=False)

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        return self._forward(step, sampled, self._guarded)

    def forward_or_raise(self, step: StepInput) -> Tensor:
        """As `forward`, but a fault of the module is raised, for verification to see."""
        return self._forward(step, None, self._advance)

    def _forward(self, step: StepInput, sampled: Tensor | None, advance: Callable[[_Slot, int], Tensor]) -> Tensor:
        if step.wants_hidden:
            return self._hidden(step)
        known = sampled.clamp(min=0).tolist() if sampled is not None else []
        token_ids = [token if token >= 0 else known[-1 - token] for token in step.token_ids]
        rows = [torch.empty(0, self.width, device=self.device)]
        for index, (first, last) in enumerate(pairwise(step.query_starts)):
            start = step.context_lengths[index] - (last - first)
            if start == 0:
                inputs = {name: self._placed(value) for name, value in step.module_inputs.get(index, {}).items()}
                self._slots[step.state_slots[index]] = _Slot(inputs=inputs)
            slot = self._slots[step.state_slots[index]]
            slot.token_ids[start:] = token_ids[first:last]
            rows.append(advance(slot, sum(first <= row < last for row in step.logit_rows)))
        return torch.cat(rows)

    def _hidden(self, step: StepInput) -> Tensor:
        """Puts what goes into the output head where `_call` takes the logits from."""
        run = self.run
        width = self.width
        seen = list[Tensor]()
        head: Any = self.module.get_output_embeddings()  # type: ignore[operator]

        def run_to_head(module: nn.Module, piece: ModuleCall) -> tuple[Tensor, Any]:
            with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
                _, cache = run(module, piece)
            return seen.pop(), cache

        try:
            self.run = run_to_head
            self.width = head.in_features
            return self.forward(replace(step, wants_hidden=False))
        finally:
            self.run = run
            self.width = width

    def _placed(self, value: Tensor) -> Tensor:
        return value.to(self.device, self.precision if value.is_floating_point() else value.dtype)

    def _guarded(self, slot: _Slot, num_logits: int) -> Tensor:
        """A cache that crashes is made anew. If that fails too, logits of NaN end this request and no other."""
        while slot.error is None:
            had_cache = slot.cache is not None
            try:
                return self._advance(slot, num_logits)
            except Exception as error:
                slot.cache = None
                if not had_cache:
                    slot.error = as_request_error(error.with_traceback(None), "The model's own code")
        return torch.full((num_logits, self.width), torch.nan, device=self.device)

    def _advance(self, slot: _Slot, num_logits: int) -> Tensor:
        way = self.cache_strategy
        start = slot.num_cached
        stop = len(slot.token_ids)
        if not num_logits and not (way.use_cache and way.takes_chunks):  # The tokens wait for the rest of the prompt.
            return torch.empty(0, self.width, device=self.device)
        if not way.is_causal:
            return torch.cat([self._call(slot, 0, end + 1, 1, False) for end in range(stop - num_logits, stop)])
        continues = (
            slot.cache is not None
            and start <= stop - max(num_logits, 1)  # Tokens that were taken back cannot leave a cache.
            and (way.takes_chunks or stop - start == 1)
            and not any(start <= length < stop for length in self.restarts)
        )
        # Only the module knows the positions that follow an image.
        use_cache = way.use_cache and not (way.needs_explicit_inputs and slot.inputs)
        return self._call(slot, start if continues else 0, stop, num_logits, use_cache)

    def _call(self, slot: _Slot, start: int, stop: int, num_logits: int, use_cache: bool) -> Tensor:
        ids = torch.tensor([slot.token_ids[start:stop]], device=self.device)
        piece = ModuleCall(
            ids, max(num_logits, 1), use_cache, needs_explicit_inputs=self.cache_strategy.needs_explicit_inputs
        )
        if start:
            piece.cache = slot.cache
            piece.start = start
            for part, attributes in slot.attributes.items():
                vars(part).update(attributes)
        else:
            piece.inputs = slot.inputs
            slot.cache = None
        try:
            with torch.no_grad():
                logits, slot.cache = self.run(self.module, piece)
        finally:
            slot.num_cached = stop
            slot.attributes = self.take_attributes()
        return logits[0, logits.shape[1] - num_logits :].float()

    def take_attributes(self) -> Attributes:
        """Some modules keep a sequence's state on themselves. The next sequence must not find it there."""
        taken = {}
        for part, pristine in self._pristine.items():
            if any(value is not pristine.get(name) and torch.is_tensor(value) for name, value in vars(part).items()):
                taken[part] = dict(vars(part))
                vars(part).clear()
                vars(part).update(pristine)
        return taken

    def cache_bytes(self, length: int) -> int:
        """What a sequence of this length holds between steps."""
        slot = _Slot([0] * length)
        self._advance(slot, 1)
        if slot.cache is None:
            return 0
        held = [slot.cache, [list(attributes.values()) for attributes in slot.attributes.values()]]
        return _bytes_in(held, {id(weight) for weight in (*self.module.parameters(), *self.module.buffers())})

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        if settings is None:
            return sampling.sample(logits, None)
        by_rank = bool(((settings[:, 1] > 0) | (settings[:, 2] < 1)).any())
        pieces = zip(logits.split(16), self.upload(settings).split(16), strict=True)  # A sort takes much memory.
        return torch.cat([sampling.sample(*piece, by_rank) for piece in pieces])

    def profile(self, step: StepInput) -> dict[str, float]:
        start = time.perf_counter()
        self.forward(step).cpu()
        return {type(self.module).__name__: time.perf_counter() - start}

    def forget(self, state_slot: int) -> None:
        self._slots.pop(state_slot, None)

    def fault(self, state_slot: int) -> Exception | None:
        return self._slots.get(state_slot, _Slot()).error

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def close(self) -> None:
        self._slots = {}
        self._pristine = {}
        del self.module
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def _bytes_in(value: Any, seen: set[int]) -> int:
    """Of the tensors that can be reached from a value, short of those in `seen` and of modules."""
    if id(value) in seen or isinstance(value, nn.Module | type):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    return sum(_bytes_in(part, seen) for part in (parts.values() if isinstance(parts, dict) else parts))

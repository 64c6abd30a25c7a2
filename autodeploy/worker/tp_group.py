"""The ranks that share one copy of a model, as the first of them sees it. It schedules and samples, and they follow."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from autodeploy.backends.program import Limits, Observer, Program
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import RankReport
from autodeploy.core.step_input import StepInput
from autodeploy.distributed import serialization
from autodeploy.distributed.connection import RendezvousInfo
from autodeploy.distributed.control import ControlGroup
from autodeploy.distributed.placement import HostResources, RankPlacement, assign_places
from autodeploy.errors import RankError, describe
from autodeploy.factories import ModelFactory
from autodeploy.ops.collective import Communicator
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter, LoraWeights
from autodeploy.plan import Plan
from autodeploy.platforms import Platform
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.worker import transport_setup

if TYPE_CHECKING:
    from autodeploy.backends.cuda.reference.baselines import Baselines

logger = logging.getLogger(__name__)

serialization.allow(Limits, StepInput, RankReport, QuantizedWeight, Adapter, LoraWeights)

# Collectives of two groups on the same GPUs could start in different orders on different ranks, and never end.
_tp_groups_on_gpus: set["TensorParallelGroup"] = set()
_turn = threading.RLock()


class TensorParallelGroup:
    """It may well be one rank alone. Each stage of the start runs on all at once: see `follower.py` for their side."""

    def __init__(self, places: list[RankPlacement], control: ControlGroup, is_in_job: bool = True) -> None:
        self.places = places
        self.control = control
        self.size = len(places)
        self._is_in_job = is_in_job
        self.is_one_host = len({place.host for place in places}) == 1
        self.communicator: Communicator | None = None
        self.reports: list[RankReport] = []  # Of the workers.
        self.baselines: Baselines | None = None  # This rank's, from loading until the end of verification.

    @classmethod
    def alone(cls, args: LlmArgs) -> Self:
        return cls(assign_places(args, [HostResources.here()]), ControlGroup(args.rank_timeout), is_in_job=False)

    def recruit(self, summon: Callable[[list[int], RendezvousInfo], None]) -> None:
        if ranks := [place.rank for place in self.places[1:]]:
            self.control.recruit(ranks, not self.is_one_host, lambda invitation: summon(ranks, invitation))

    def open(self, args: LlmArgs, target: Platform, factory: ModelFactory, stored_dtype: torch.dtype) -> None:
        """The workers open the checkpoint while this rank captures the model."""
        self.target = target
        if self.size > 1:
            self._transport = transport_setup.choose_transport(target, self.is_one_host)
            order = {"order": "open", "source": _source(args, factory), "dtype": stored_dtype}
            options = args.to_data(with_model=False)
            for place in self.places[1:]:
                self.control.tell(order | {"args": options, "place": place}, [place.rank])

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Capturing a large model takes minutes. If a rank is lost meanwhile, it ends at the next module."""
        with ExitStack() as undo:
            for module in model.modules() if self._is_in_job else ():
                undo.enter_context(module.register_forward_pre_hook(lambda *_: self.control.check()))
            yield

    def free_memory(self) -> int:
        """The least that any rank has. Once, between `open` and `load`."""
        answers = self.control.answers(patient=True)  # They may have to download the checkpoint.
        for rank, answer in answers.items():
            if answer["has_kernels"] != bool(self.target.library):
                raise RankError(f"Only one of ranks {self.places[0].rank} and {rank} has the C kernels. Reinstall it.")
            if fault := answer["fault"]:
                logger.warning("Rank %d gets its weights from this one, as it cannot open the model: %s", rank, fault)
        return min([self.target.free_memory(), *(answer["free_bytes"] for answer in answers.values())])

    def load(
        self,
        plans: list[Plan],
        read: Callable[..., Tensor | QuantizedWeight],
        limits: Limits,
        rounding: torch.dtype | None,
    ) -> Program:
        """`rounding` is what `read` rounds floats to. A worker that reads for itself does the same."""
        if self.size > 1:
            self._connect()
            self.control.on_note = lambda rank, wanted: self.control.tell(read(*wanted), [rank]) if wanted else None
        order = {"order": "load", "limits": limits}
        order |= {"rounding": rounding}
        for place, plan in zip(self.places[1:], plans[1:], strict=True):
            self.control.tell(order | {"plan": plan.to_data(), "tensors": plan.tensors}, [place.rank])
        self._own, self.baselines = load_rank(self.target, plans[0], read, limits, self.communicator)
        return self._own if self.size == 1 else TensorParallelProgram(self, self._own)

    def _connect(self) -> None:
        try:
            with self.turn():
                ranks = [place.rank for place in self.places]
                communicator = self.communicator = transport_setup.connect_driver(
                    self.control, ranks, self.target, self._transport
                )
        except Exception as error:
            self.control.check(patience=1)
            self.control.fail(failure := RankError(f"The ranks cannot connect to each other ({describe(error)})."))
            raise failure from error
        self.control.on_failure(lambda _: communicator.abort())

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For all that runs collectives. While there are other groups on GPUs, it ends only when they have."""
        if self.size == 1 or self.target.device.type != "cuda":
            yield
            return
        with _turn:
            for other in () if self in _tp_groups_on_gpus else _tp_groups_on_gpus:
                torch.cuda.current_stream(other.target.device).synchronize()
            _tp_groups_on_gpus.add(self)
            yield
            if len(_tp_groups_on_gpus) > 1:
                torch.cuda.current_stream(self.target.device).synchronize()

    def settle_cache(self, most_blocks: int, count_kv_blocks: Callable[[int], int]) -> int:
        """Gives all ranks their final cache. `count_kv_blocks` says how many blocks so many free bytes allow."""
        own = self._own
        del self._own
        self.reports = list(self.control.answers().values())
        self.control.on_note = lambda rank, note: None
        free = self._on_all({"order": "measure"}, lambda: self.target.free_for_cache(own))
        num_blocks = most_blocks if free[0] is None else min(most_blocks, count_kv_blocks(min(free)))
        self._on_all(
            {"order": "allocate", "block_table": num_blocks}, lambda: self.target.allocate_cache(own, num_blocks)
        )
        return num_blocks

    def run_baseline(
        self,
        steps: list[StepInput],
        adapter: Adapter | None,
        replays: bool = False,
        scale: float | None = None,
        observer: Observer | None = None,
    ) -> Tensor:
        """`Baselines.run` on all ranks."""
        assert self.baselines
        run = (steps, adapter, replays, scale)
        return self._on_all({"order": "run_baseline", "run": run}, partial(self.baselines.run, *run, observer))[0]

    def has_exact_baselines(self) -> bool:
        return all(self._on_all({"order": "is_exact"}, lambda: self.baselines and self.baselines.is_exact))

    def record_choices(self, steps: list[StepInput]) -> None:
        assert self.baselines
        self._on_all({"order": "record_choices", "steps": steps}, partial(self.baselines.record_choices, steps))

    def drop_baselines(self) -> None:
        if self.baselines:
            self.baselines = None
            self.control.tell({"order": "drop_baselines"})

    def _on_all(self, order: dict[str, Any], own_part: Callable[[], Any]) -> list[Any]:
        with self.turn():
            self.control.tell(order)
            with self.control.waiting_for(self.absent):
                own = own_part()
            return [own, *self.control.answers().values()]

    def absent(self) -> list[int]:
        known = [self.places[index].rank for index in self.communicator.absent()] if self.communicator else []
        return known or list(self.control.links)

    def close(self) -> None:
        communicator = self.communicator
        self.communicator = None
        self.baselines = None
        self.control.close()
        with _turn if self in _tp_groups_on_gpus else nullcontext():
            _tp_groups_on_gpus.discard(self)
        if communicator:
            communicator.close()


def load_rank(
    target: Platform,
    plan: Plan,
    read: Callable[..., Tensor | QuantizedWeight],
    limits: Limits,
    communicator: Communicator | None,
) -> tuple[Program, "Baselines | None"]:
    """One rank's program and, where a GPU rounds what passes between its ops, the baselines to verify it with."""
    sources = (plan.tensors, read, limits.max_seq_len, plan.coded)
    if target.name != "cuda":
        return target.load(plan, Constants(*sources), limits, communicator), None
    from autodeploy.backends.cuda.reference.baselines import Baselines, DtypeRecordingConstants  # It imports Triton.

    constants = DtypeRecordingConstants(*sources)
    program: Any = target.load(plan, constants, limits, communicator)
    return program, None if program.precision == torch.float32 else Baselines(program, constants)


def _source(args: LlmArgs, factory: ModelFactory) -> dict[str, Any] | None:
    """The options with which another process opens the same checkpoint. None where only this one can."""
    if not factory.is_builtin:
        return None
    try:
        serialization.encode(source := args.to_data())
    except TypeError:
        return None
    return source


def share_sampled(communicator: Communicator, program: Program, count: int, sampled: Tensor | None = None) -> Tensor:
    """Takes the driver's last tokens to the other devices, with no wait on any host."""
    own = torch.zeros(count, dtype=torch.int32, device=program.device) if sampled is None else sampled
    return communicator.all_reduce(own.float().unsqueeze(0))[0].int()


class TensorParallelProgram(Program):
    """The driver's part of the model, in step with those of the others."""

    def __init__(self, tp_group: TensorParallelGroup, own: Program) -> None:
        self._tp_group = tp_group
        self._control = tp_group.control
        self._own = own
        self.device = own.device
        self.kernels = own.kernels
        self.precision = own.precision
        self.weight_bytes = own.weight_bytes
        self.pytorch_ops = own.pytorch_ops
        self.logit_kernels = own.logit_kernels
        self.upload, self.download = own.upload, own.download  # type: ignore[method-assign]

    @contextmanager
    def _together(self) -> Iterator[None]:
        """A step that breaks off leaves the ranks at different points, so it is the tensor-parallel group's last."""
        try:
            with self._control.waiting_for(self._tp_group.absent):
                yield
        except BaseException as error:
            self._control.check(patience=1)
            self._control.fail(
                RankError(f"A step broke off on rank {self._tp_group.places[0].rank} ({describe(error)}).")
            )
            raise
        self._control.check()

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        assert self._tp_group.communicator
        with self._tp_group.turn(), self._together():
            count = 0 if sampled is None else len(sampled)
            manner = {"watched": observer is not None, "exact": exact}
            self._control.tell({"order": "forward", "step": step, "sampled": count} | manner)
            if count:
                share_sampled(self._tp_group.communicator, self._own, count, sampled)
            return self._own.forward(step, sampled, exact=exact, observer=observer)

    def profile(self, step: StepInput) -> dict[str, float]:
        with self._tp_group.turn(), self._together():
            self._control.tell({"order": "profile", "step": step})
            return self._own.profile(step)

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        with self._tp_group.turn(), self._together():
            self._control.tell({"order": "set_adapter", "slot": slot, "adapter": adapter})
            self._own.set_adapter(slot, adapter)

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        return self._own.sample(logits, settings)

    def active(self) -> AbstractContextManager[object]:
        return self._own.active()

    def fence(self) -> Callable[[], None]:
        wait = self._own.fence()

        def watched() -> None:
            with self._together():
                wait()

        return watched if self.device.type == "cuda" else wait

    def close(self) -> None:
        try:
            self._own.close()  # CUDA graphs hold on to their communicator, so they go first.
        finally:
            self._tp_group.close()

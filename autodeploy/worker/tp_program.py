"""The program that the engine runs when a model is sharded over several ranks."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from torch import Tensor

from autodeploy.backends.plan_weights import WeightReader
from autodeploy.backends.program import Observer, Program
from autodeploy.core.step_input import StepInput
from autodeploy.errors import RankError, describe
from autodeploy.ops.collective import Communicator
from autodeploy.ops.lora import Adapter
from autodeploy.worker.messages import Done, Forward, Profile, SetAdapter, Sleep, WakeUp, WriteWeights
from autodeploy.worker.shard import share_sampled
from autodeploy.worker.tp_group import TensorParallelGroup


class TensorParallelProgram(Program):
    """Runs the driver's shard of a model, and has the workers run theirs at the same time. Only the driver samples."""

    def __init__(self, tp_group: TensorParallelGroup, communicator: Communicator, shard: Program) -> None:
        self._tp_group = tp_group
        self._control = tp_group.control
        self._communicator = communicator
        self._shard = shard
        self.device = shard.device
        self.kernels = shard.kernels
        self.precision = shard.precision
        self.weight_bytes = shard.weight_bytes
        self.pytorch_ops = shard.pytorch_ops
        self.logit_kernels = shard.logit_kernels

    @property
    def hidden_states(self) -> Tensor:  # type: ignore[override]
        """Every rank has them whole."""
        return self._shard.hidden_states

    @contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """Times the block out, and fails the group if it raises, since the ranks are then at different points."""
        try:
            with self._control.waiting_for(self._tp_group.late_ranks):
                yield
        except BaseException as error:
            self._control.check(wait_seconds=1)  # A worker may know the cause.
            self._control.fail(RankError(f"A step broke off on rank {self._tp_group.ranks[0]} ({describe(error)})."))
            raise
        self._control.check()

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        num_sampled = 0 if sampled is None else len(sampled)
        with self._tp_group.gpu_turn(self.device), self._in_lockstep():
            self._control.broadcast(Forward(step, num_sampled, exact, op_by_op=observer is not None))
            if sampled is not None and num_sampled:
                share_sampled(self._communicator, sampled)
            return self._shard.forward(step, sampled, exact=exact, observer=observer)

    def profile(self, step: StepInput) -> dict[str, float]:
        with self._tp_group.gpu_turn(self.device), self._in_lockstep():
            self._control.broadcast(Profile(step))
            return self._shard.profile(step)

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        with self._tp_group.gpu_turn(self.device), self._in_lockstep():
            self._control.broadcast(SetAdapter(slot, adapter))
            self._shard.set_adapter(slot, adapter)

    def write_weights(self, names: Collection[str], read: WeightReader) -> None:
        with self._tp_group.sending_weights(read):
            self._run_on_all(WriteWeights(list(names)), partial(self._shard.write_weights, names, read))

    def sleep(self, keeps_weights: bool) -> None:
        self._run_on_all(Sleep(keeps_weights), partial(self._shard.sleep, keeps_weights))

    def wake_up(self, with_cache: bool) -> None:
        self._run_on_all(WakeUp(with_cache), partial(self._shard.wake_up, with_cache))

    def _run_on_all(self, command: object, run_here: Callable[[], None]) -> None:
        with self._in_lockstep():
            self._tp_group.run_on_all(self.device, command, Done, run_here)

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        return self._shard.sample(logits, settings)

    def active(self) -> AbstractContextManager[object]:
        return self._shard.active()

    def host_buffer(self, num_bytes: int) -> Tensor:
        return self._shard.host_buffer(num_bytes)

    def upload(self, tensor: Tensor) -> Tensor:
        return self._shard.upload(tensor)

    def download(self, tensor: Tensor) -> Tensor:
        return self._shard.download(tensor)

    def fence(self) -> Callable[[], None]:
        wait = self._shard.fence()
        if self.device.type != "cuda":
            return wait

        def wait_in_lockstep() -> None:  # On a GPU, this is where the host waits for the collectives.
            with self._in_lockstep():
                wait()

        return wait_in_lockstep

    def close(self) -> None:
        try:
            self._shard.close()  # CUDA graphs hold on to their communicator, so they go first.
        finally:
            self._tp_group.close()

"""The ranks that share one copy of a model, as their driver sees them. `worker.py` is the other side."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Self, TypeVar

import torch
from torch import nn

from autodeploy.backends.plan_weights import WeightReader
from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.control import ControlGroup
from autodeploy.distributed.dispatcher import Dispatcher
from autodeploy.distributed.host import HostResources
from autodeploy.distributed.placement import RankPlacement, place_ranks
from autodeploy.distributed.rendezvous import RendezvousInfo
from autodeploy.errors import RankError, describe
from autodeploy.ops.collective import Communicator
from autodeploy.platforms import Platform
from autodeploy.worker import transport_setup
from autodeploy.worker.messages import WORKER_PROTOCOL, ReadWeight, Weight

Result = TypeVar("Result")
Reply = TypeVar("Reply")

# The collectives of two groups on the same GPUs could start in different orders on different ranks, and never end.
# So such groups take turns. These are the groups that have had one, each with its driver's GPU.
_groups_on_gpus: dict["TensorParallelGroup", torch.device] = {}
_gpu_lock = threading.RLock()


class TensorParallelGroup:
    """The driver's connections to its workers. A model that is not sharded has a group of one rank.

    `GroupLoader` loads a model onto the group, and `TensorParallelProgram` runs it.

    Args:
        placements: Those of the group's ranks, with the driver first.
        timeout: The option `rank_timeout`.
        parent: The control group of the job, if the driver is rank 0.
        is_in_job: Whether there are other ranks at all, whose loss would fail this group.
    """

    def __init__(
        self,
        placements: list[RankPlacement],
        timeout: float,
        parent: ControlGroup | None = None,
        is_in_job: bool = True,
    ) -> None:
        self.placements = placements
        self.ranks = [placement.rank for placement in placements]
        self.size = len(placements)
        self.is_one_host = len({placement.host for placement in placements}) == 1
        self.control = ControlGroup(timeout, WORKER_PROTOCOL, parent)
        self._is_in_job = is_in_job
        self._communicator: Communicator | None = None  # None while the ranks are not connected.

    @classmethod
    def alone(cls, args: LlmArgs) -> Self:
        """Returns a group of this process alone."""
        return cls(place_ranks(args, [HostResources.here()]), args.rank_timeout, is_in_job=False)

    def driver_alone(self) -> "TensorParallelGroup":
        """Returns a new group of this one's driver alone, for a model that is not sharded, such as a draft model."""
        return TensorParallelGroup(self.placements[:1], self.control.timeout, is_in_job=False)

    def accept_workers(self, send_rendezvous: Callable[[list[int], RendezvousInfo], None]) -> None:
        """Waits until all workers have connected. `send_rendezvous` tells the given ranks where to do so."""
        workers = self.ranks[1:]
        if workers:
            self.control.accept_workers(workers, not self.is_one_host, partial(send_rendezvous, workers))

    def connect(self, platform: Platform, transport: str) -> Communicator:
        """Sets up the collectives between the ranks, and returns the driver's communicator. `close` closes it."""
        try:
            with self.gpu_turn(platform.device):
                communicator = transport_setup.connect_driver(self.control, self.ranks, platform, transport)
                self._communicator = communicator
        except Exception as error:
            self.control.check(wait_seconds=1)  # A worker may know the cause.
            failure = RankError(f"The ranks cannot connect to each other ({describe(error)}).")
            self.control.fail(failure)
            raise failure from error
        self.control.on_failure(lambda _: communicator.abort())
        return communicator

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Stops a run of the model at its next module if a rank is lost. Capturing a large model takes minutes."""
        with ExitStack() as hooks:
            if self._is_in_job:
                for module in model.modules():
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_: self.control.check()))
            yield

    @contextmanager
    def gpu_turn(self, device: torch.device) -> Iterator[None]:
        """Keeps the collectives inside the block apart from those of other groups on GPUs.

        While there are such groups, the block ends only when its collectives have.
        """
        if self.size == 1 or device.type != "cuda":
            yield
            return
        with _gpu_lock:
            if self not in _groups_on_gpus:
                # A group that was alone until now has not waited for its collectives.
                for other_device in _groups_on_gpus.values():
                    torch.cuda.current_stream(other_device).synchronize()
                _groups_on_gpus[self] = device
            yield
            if len(_groups_on_gpus) > 1:
                torch.cuda.current_stream(device).synchronize()

    def run_on_all(
        self, device: torch.device, command: object, reply_type: type[Reply], run_here: Callable[[], Result]
    ) -> tuple[Result, list[Reply]]:
        """Runs a command on the workers and a function on the driver at the same time. They may use collectives.

        Returns:
            The function's result, and the workers' replies.
        """
        with self.gpu_turn(device):
            self.control.broadcast(command)
            with self.control.waiting_for(self.late_ranks):
                result = run_here()
            return result, list(self.control.collect_replies(reply_type).values())

    @contextmanager
    def sending_weights(self, read: WeightReader) -> Iterator[None]:
        """Answers the workers that ask for a weight inside the block. Afterwards nothing here holds on to `read`."""

        def send(request: ReadWeight) -> None:
            self.control.broadcast(Weight(read(request.name, request.part)), [request.rank])

        dispatcher = Dispatcher()
        dispatcher.add(ReadWeight, send)
        self.control.on_notification(dispatcher)
        try:
            yield
        finally:
            self.control.on_notification(Dispatcher())

    def late_ranks(self) -> list[int]:
        """Returns the ranks that a collective is waiting for, or all workers if the transport cannot tell."""
        communicator = self._communicator
        if communicator:
            late = [self.ranks[index] for index in communicator.absent()]
            if late:
                return late
        return list(self.control.connections)

    def close(self) -> None:
        """Disconnects the workers, which then free their shards. It may be called again."""
        communicator = self._communicator
        self._communicator = None
        self.control.close()
        if self in _groups_on_gpus:
            with _gpu_lock:
                _groups_on_gpus.pop(self, None)
        if communicator:
            communicator.close()

"""A rank that runs its shard of a model at the driver's commands. `tp_group.py` is the other side."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.client import ControlClient
from autodeploy.distributed.dispatcher import Dispatcher
from autodeploy.errors import describe
from autodeploy.factories import OpenModel
from autodeploy.factories.base import Part
from autodeploy.ops.collective import Communicator
from autodeploy.plan import Plan
from autodeploy.platforms import Platform, choose_platform
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.worker import messages, transport_setup
from autodeploy.worker.shard import load_shard, share_sampled

if TYPE_CHECKING:
    from autodeploy.backends.cuda.reference.baselines import Baselines

_BETWEEN_STEPS_SECONDS = 0.002  # The driver samples meanwhile. A core that has slept would hold up the next step.

# An error in one of these leaves the ranks at different points, so it ends the job whatever its type.
_LOCKSTEP_COMMANDS = (
    messages.Connect
    | messages.Forward
    | messages.Profile
    | messages.SetAdapter
    | messages.WriteWeights
    | messages.Sleep
    | messages.WakeUp
)


class Worker:
    """Handles the commands of `messages.py`. It never runs the model's own code, sees a request, or samples."""

    def __init__(self, client: ControlClient) -> None:
        self._client = client
        self._platform: Platform | None = None
        self._model: OpenModel | None = None
        self._communicator: Communicator | None = None
        self._program: Program | None = None
        self._baselines: Baselines | None = None

    @torch.no_grad()
    def serve(self) -> None:
        """Handles commands until the driver disconnects or one fails, and then frees the shard."""
        dispatcher = self._dispatcher()
        command = None
        try:
            for command in self._client.commands():
                dispatcher.dispatch(command)
        except Exception as error:
            self._client.report_error(error, ends_job=isinstance(command, _LOCKSTEP_COMMANDS))
            if self._communicator:  # Its device may be waiting for a collective that cannot end now.
                self._communicator.abort()
        finally:
            self._close()

    def _dispatcher(self) -> Dispatcher:
        dispatcher = Dispatcher()
        dispatcher.add(messages.OpenCheckpoint, self.open_checkpoint)
        dispatcher.add(messages.ConnectSharedMemory, self.connect)
        dispatcher.add(messages.ConnectMpi, self.connect)
        dispatcher.add(messages.ConnectTorch, self.connect)
        dispatcher.add(messages.LoadShard, self.load)
        dispatcher.add(messages.MeasureCacheMemory, self.measure_cache_memory)
        dispatcher.add(messages.AllocateCache, self.allocate_cache)
        dispatcher.add(messages.RecordExpertChoices, self.record_expert_choices)
        dispatcher.add(messages.RunBaseline, self.run_baseline)
        dispatcher.add(messages.DescribeBaselines, self.describe_baselines)
        dispatcher.add(messages.DropBaselines, self.drop_baselines)
        dispatcher.add(messages.Forward, self.forward)
        dispatcher.add(messages.Profile, self.profile)
        dispatcher.add(messages.SetAdapter, self.set_adapter)
        dispatcher.add(messages.WriteWeights, self.write_weights)
        dispatcher.add(messages.Sleep, self.sleep)
        dispatcher.add(messages.WakeUp, self.wake_up)
        return dispatcher

    def _close(self) -> None:
        self._baselines = None
        self._model = None
        if self._program:
            self._program.close()
            self._program = None
        if self._communicator:
            self._communicator.close()
        if self._platform:
            self._platform.release()

    def open_checkpoint(self, command: messages.OpenCheckpoint) -> None:
        platform = choose_platform(LlmArgs.from_data(command.args), command.stored_dtype, {}, command.placement)
        self._platform = platform
        torch.set_num_threads(platform.num_threads)
        open_error = None
        try:
            if command.model_args:
                factory = LlmArgs.from_data(command.model_args).create_factory()
                factory.prefetch_checkpoint()
                self._model = factory.open_model()
        except Exception as error:  # The files may lie on the driver's host alone, or its script has added the type.
            open_error = describe(error)
        self._client.reply(messages.CheckpointOpened(platform.free_memory(), bool(platform.library), open_error))

    def connect(self, command: messages.Connect) -> None:
        assert self._platform
        self._communicator = transport_setup.connect_worker(self._client, command, self._platform)
        self._client.on_driver_lost = self._communicator.abort

    def load(self, command: messages.LoadShard) -> None:
        platform = self._platform
        assert platform
        plan = Plan.from_data(command.plan, command.tensors)
        limits = replace(command.limits, threads=platform.num_threads)
        read = partial(self._read_weight, plan.coded, command.rounding)
        self._program, self._baselines = load_shard(platform, plan, read, limits, self._communicator, packed={})
        self._model = None
        platform.release()
        self._client.reply(platform.rank_report(self._program))

    def _read_weight(
        self, quant_types: dict[str, str], rounding: torch.dtype | None, name: str, part: Part | None = None
    ) -> Tensor | QuantizedWeight:
        """Reads a weight from the checkpoint, or else asks the driver for it.

        A weight that the driver has quantized always comes from there, so that all ranks have the same codes.
        """
        model = self._model
        is_quantized = name in quant_types
        if model is None or (is_quantized and name not in model.kinds):
            return self._ask_for_weight(name, part)
        self._client.report_progress()
        if is_quantized:
            return model.read_coded(name)
        weight = model.read(name, part)
        if rounding and weight.is_floating_point():
            return weight.to(rounding)
        return weight

    def _ask_for_weight(self, name: str, part: Part | None = None) -> Tensor | QuantizedWeight:
        self._client.notify(messages.ReadWeight(self._client.rank, name, part))
        return self._client.receive(messages.Weight).value

    def measure_cache_memory(self, command: messages.MeasureCacheMemory) -> None:
        assert self._platform
        self._client.reply(messages.CacheMemory(self._platform.free_for_cache(self._program)))

    def allocate_cache(self, command: messages.AllocateCache) -> None:
        assert self._platform
        self._platform.allocate_cache(self._program, command.num_blocks)
        self._client.reply(messages.Done())

    def record_expert_choices(self, command: messages.RecordExpertChoices) -> None:
        assert self._baselines
        self._baselines.record_choices(command.steps)
        self._client.reply(messages.Done())

    def run_baseline(self, command: messages.RunBaseline) -> None:
        assert self._baselines
        self._baselines.run(command.steps, command.adapter, command.replays, command.scale)
        self._client.reply(messages.Done())

    def describe_baselines(self, command: messages.DescribeBaselines) -> None:
        assert self._baselines
        self._client.reply(messages.BaselineInfo(self._baselines.is_exact))

    def drop_baselines(self, command: messages.DropBaselines) -> None:
        assert self._platform
        self._baselines = None
        self._platform.release()

    def forward(self, command: messages.Forward) -> None:
        assert self._program
        assert self._communicator
        sampled = None
        if command.num_sampled:
            zeros = torch.zeros(command.num_sampled, dtype=torch.int32, device=self._program.device)
            sampled = share_sampled(self._communicator, zeros)
        observer = _observe_nothing if command.op_by_op else None
        self._program.forward(command.step, sampled, exact=command.exact, observer=observer)
        self._client.connection.spin_until_readable(_BETWEEN_STEPS_SECONDS)

    def profile(self, command: messages.Profile) -> None:
        assert self._program
        self._program.profile(command.step)

    def set_adapter(self, command: messages.SetAdapter) -> None:
        assert self._program
        self._program.set_adapter(command.slot, command.adapter)

    def write_weights(self, command: messages.WriteWeights) -> None:
        assert self._program
        self._program.write_weights(command.names, self._ask_for_weight)
        self._client.reply(messages.Done())

    def sleep(self, command: messages.Sleep) -> None:
        assert self._program
        self._program.sleep(command.keeps_weights)
        self._client.reply(messages.Done())

    def wake_up(self, command: messages.WakeUp) -> None:
        assert self._program
        self._program.wake_up(command.with_cache)
        self._client.reply(messages.Done())


def _observe_nothing(*_: object) -> None:
    """An observer that only makes a step run op by op, which all ranks must do or none."""

"""Loads a model onto all ranks of a tensor-parallel group. Each stage runs on the driver and the workers at once."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from autodeploy.backends.plan_weights import WeightReader
from autodeploy.backends.program import Limits, Program
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.packed_matrix import PackedMatrix
from autodeploy.core.report import RankReport
from autodeploy.errors import RankError
from autodeploy.factories import ModelFactory
from autodeploy.plan import Plan
from autodeploy.platforms import Platform
from autodeploy.worker import messages, transport_setup
from autodeploy.worker.group_baselines import GroupBaselines
from autodeploy.worker.shard import load_shard
from autodeploy.worker.tp_group import TensorParallelGroup
from autodeploy.worker.tp_program import TensorParallelProgram

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedShards:
    """A model whose weights are on all ranks of a group. It can run once `GroupLoader.allocate_cache` has."""

    program: Program  # Runs all shards.
    own_shard: Program  # The driver's. In a group of one rank, that is `program`.
    baselines: GroupBaselines | None  # Only where a GPU rounds what passes between its ops.
    worker_reports: list[RankReport]
    transport: str | None  # The name of what carries the collectives.

    def drop_baselines(self) -> None:
        """Frees what only verification needs."""
        if self.baselines:
            self.baselines.close()


class GroupLoader:
    """The driver's side of loading one model. Call `free_memory`, `load` and `allocate_cache` in this order, once each.

    Making it has the workers open the checkpoint, which they do while the driver captures the model.

    Args:
        tp_group: The ranks.
        platform: The driver's device.
        args: The options, as the user gave them.
        factory: The driver's source of the checkpoint.
        stored_dtype: The type of the checkpoint's weights.
    """

    def __init__(
        self,
        tp_group: TensorParallelGroup,
        platform: Platform,
        args: LlmArgs,
        factory: ModelFactory,
        stored_dtype: torch.dtype,
    ) -> None:
        self.tp_group = tp_group
        self.platform = platform
        self._control = tp_group.control
        self._transport: str | None = None
        if tp_group.size > 1:
            self._transport = transport_setup.choose_transport(platform, tp_group.is_one_host)
            options = args.to_data(with_model=False)
            model_args = _model_args(args, factory)
            for placement in tp_group.placements[1:]:
                command = messages.OpenCheckpoint(options, model_args, stored_dtype, placement)
                self._control.broadcast(command, [placement.rank])

    def free_memory(self) -> int:
        """Waits until the workers have opened the checkpoint, and returns the fewest free bytes that any rank has."""
        # They may have to download it.
        replies = self._control.collect_replies(messages.CheckpointOpened, use_timeout=False)
        free_bytes = self.platform.free_memory()
        for rank, reply in replies.items():
            if reply.has_c_kernels != bool(self.platform.library):
                driver = self.tp_group.ranks[0]
                raise RankError(f"Only one of ranks {driver} and {rank} has the C kernels. Reinstall it.")
            if reply.error:
                logger.warning(
                    "Rank %d gets its weights from this one, as it cannot open the model: %s", rank, reply.error
                )
            free_bytes = min(free_bytes, reply.free_bytes)
        return free_bytes

    def load(
        self,
        plans: list[Plan],
        read: WeightReader,
        limits: Limits,
        rounding: torch.dtype | None,
        packed: Mapping[str, PackedMatrix],
    ) -> LoadedShards:
        """Connects the ranks, and has each load its shard.

        Args:
            plans: One for each rank.
            read: Reads a weight on the driver, for itself or for a worker that cannot.
            limits: The largest step, and the largest cache.
            rounding: What `read` rounds floats to. A worker that reads for itself does the same.
            packed: The matrices that the driver need not read and pack.
        """
        communicator = None
        if self._transport:
            communicator = self.tp_group.connect(self.platform, self._transport)
        with self.tp_group.sending_weights(read):
            for rank, plan in zip(self.tp_group.ranks[1:], plans[1:], strict=True):
                self._control.broadcast(messages.LoadShard(plan.to_data(), plan.tensors, limits, rounding), [rank])
            own_shard, own_baselines = load_shard(self.platform, plans[0], read, limits, communicator, packed)
            worker_reports = self._collect_reports(own_shard)
        baselines = None
        if own_baselines:
            baselines = GroupBaselines(self.tp_group, self.platform.device, own_baselines)
        if communicator is None:
            return LoadedShards(own_shard, own_shard, baselines, worker_reports, transport=None)
        program = TensorParallelProgram(self.tp_group, communicator, own_shard)
        return LoadedShards(program, own_shard, baselines, worker_reports, communicator.name)

    def _collect_reports(self, own_shard: Program) -> list[RankReport]:
        """Waits until the workers have loaded their shards. If one fails, the driver frees its own."""
        try:
            return list(self._control.collect_replies(RankReport).values())
        except BaseException:
            own_shard.close()
            raise

    def allocate_cache(self, shards: LoadedShards, max_blocks: int, count_blocks: Callable[[int], int]) -> int:
        """Gives all ranks a KV cache of the same size, which the rank with the least memory decides.

        Args:
            shards: What `load` has returned.
            max_blocks: The most blocks that are wanted.
            count_blocks: Returns how many blocks fit in so many free bytes.

        Returns:
            The number of blocks.
        """
        device = self.platform.device
        measure = partial(self.platform.free_for_cache, shards.own_shard)
        own_bytes, replies = self.tp_group.run_on_all(
            device, messages.MeasureCacheMemory(), messages.CacheMemory, measure
        )
        num_blocks = max_blocks
        if own_bytes is not None:
            worker_bytes = [reply.free_bytes for reply in replies if reply.free_bytes is not None]
            num_blocks = min(max_blocks, count_blocks(min([own_bytes, *worker_bytes])))
        allocate = partial(self.platform.allocate_cache, shards.own_shard, num_blocks)
        self.tp_group.run_on_all(device, messages.AllocateCache(num_blocks), messages.Done, allocate)
        return num_blocks


def _model_args(args: LlmArgs, factory: ModelFactory) -> dict[str, Any] | None:
    """Returns the options with which another process opens the same checkpoint, or None if only this one can."""
    if not factory.is_builtin:
        return None
    try:
        model_args = args.to_data()
        messages.WORKER_PROTOCOL.encode(model_args)
    except TypeError:
        return None
    return model_args

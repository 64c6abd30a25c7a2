"""The messages between the driver of a tensor-parallel group and its workers, in the order in which they are sent."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.program import Limits
from autodeploy.core.layer_groups import LayerGroups
from autodeploy.core.report import RankReport
from autodeploy.core.step_input import StepInput
from autodeploy.distributed.messages import protocol
from autodeploy.distributed.placement import RankPlacement
from autodeploy.factories.base import Part
from autodeploy.ops.lora import Adapter, LoraWeights
from autodeploy.quantization.quantized_weight import QuantizedWeight


@dataclass
class Done:
    """The reply to a command that has no result."""


# Opening the checkpoint.


@dataclass
class OpenCheckpoint:
    """Has the worker set up its device and open the checkpoint. It replies with `CheckpointOpened`."""

    args: dict[str, Any]  # As `LlmArgs.to_data` gives them, without those that name the model.
    model_args: dict[str, Any] | None  # With those. None if only the driver can open the model.
    stored_dtype: torch.dtype
    placement: RankPlacement


@dataclass
class CheckpointOpened:
    """What a worker has found."""

    free_bytes: int
    has_c_kernels: bool
    error: str | None  # Why it cannot open the checkpoint. It then gets its weights from the driver.


# Setting up the collectives. The driver sends one of these three.


@dataclass
class ConnectSharedMemory:
    """Has the worker map the file that follows this message."""

    ranks: list[int]


@dataclass
class ConnectMpi:
    """Has the worker join an MPI communicator."""

    ranks: list[int]
    tag: int


@dataclass
class ConnectTorch:
    """Has the worker join a process group of NCCL or gloo."""

    ranks: list[int]
    address: str  # The driver's. A worker on another host goes by its connection instead.
    port: int  # Of the driver's store.
    timeout: float


Connect = ConnectSharedMemory | ConnectMpi | ConnectTorch

# Loading.


@dataclass
class LoadShard:
    """Has the worker load its shard of the model. It replies with a `RankReport`."""

    plan: dict[str, Any]  # As `Plan.to_data` gives it.
    tensors: dict[str, Tensor]  # The plan's own.
    limits: Limits
    rounding: torch.dtype | None  # What float weights are rounded to as they are read.


@dataclass
class ReadWeight:
    """A worker's notification that it cannot read a weight itself. The driver sends it a `Weight`."""

    rank: int
    name: str
    part: Part | None


@dataclass
class Weight:
    """A weight that the driver has read for a worker."""

    value: Tensor | QuantizedWeight


@dataclass
class MeasureCacheMemory:
    """Asks for the worker's `CacheMemory`."""


@dataclass
class CacheMemory:
    """The memory that a worker has left for the KV cache."""

    free_bytes: int | None  # None if its program has its cache already.


@dataclass
class AllocateCache:
    """Has the worker allocate its KV cache. It replies with `Done`."""

    num_blocks: int


# Verification against float32 baselines, on GPUs only. `Baselines` explains the fields.


@dataclass
class RecordExpertChoices:
    """Has the worker run these steps and record its routing. It replies with `Done`."""

    steps: list[StepInput]


@dataclass
class RunBaseline:
    """Has the worker take its part in a baseline run. It replies with `Done`."""

    steps: list[StepInput]
    adapter: Adapter | None
    replays: bool
    scale: float | None


@dataclass
class DescribeBaselines:
    """Asks for the worker's `BaselineInfo`."""


@dataclass
class BaselineInfo:
    """Whether a worker's float32 run is free of rounding."""

    is_exact: bool


@dataclass
class DropBaselines:
    """Verification has ended, so the worker frees what it kept for that."""


# Serving. These get no reply, since the collectives keep the ranks in step.


@dataclass
class Forward:
    """Has the worker call `Program.forward`."""

    step: StepInput
    num_sampled: int  # So many tokens of the step before follow through an all-reduce.
    exact: bool
    op_by_op: bool  # The driver has an observer.


@dataclass
class Profile:
    """Has the worker call `Program.profile`."""

    step: StepInput


@dataclass
class SetAdapter:
    """Has the worker call `Program.set_adapter`."""

    slot: int
    adapter: Adapter


# Training loops. The worker replies to each with `Done`.


@dataclass
class WriteWeights:
    """Has the worker call `Program.write_weights`. It asks for its parts of these weights with `ReadWeight`."""

    names: list[str]


@dataclass
class Sleep:
    """Has the worker call `Program.sleep`."""

    keeps_weights: bool


@dataclass
class WakeUp:
    """Has the worker call `Program.wake_up`."""

    with_cache: bool


WORKER_PROTOCOL = protocol(
    Done,
    OpenCheckpoint,
    CheckpointOpened,
    ConnectSharedMemory,
    ConnectMpi,
    ConnectTorch,
    LoadShard,
    ReadWeight,
    Weight,
    MeasureCacheMemory,
    CacheMemory,
    AllocateCache,
    RecordExpertChoices,
    RunBaseline,
    DescribeBaselines,
    BaselineInfo,
    DropBaselines,
    Forward,
    Profile,
    SetAdapter,
    WriteWeights,
    Sleep,
    WakeUp,
    # What those hold.
    Adapter,
    LayerGroups,
    Limits,
    LoraWeights,
    QuantizedWeight,
    RankPlacement,
    RankReport,
    StepInput,
)

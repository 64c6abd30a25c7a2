"""What the driver and the workers do alike, each with its own shard of the model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autodeploy.backends.plan_weights import WeightReader
from autodeploy.backends.program import Limits, Program
from autodeploy.core.packed_matrix import PackedMatrix
from autodeploy.ops.collective import Communicator
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan
from autodeploy.platforms import Platform

if TYPE_CHECKING:
    from autodeploy.backends.cuda.reference.baselines import Baselines


def load_shard(
    platform: Platform,
    plan: Plan,
    read: WeightReader,
    limits: Limits,
    communicator: Communicator | None,
    packed: Mapping[str, PackedMatrix],
) -> tuple[Program, "Baselines | None"]:
    """Returns one rank's program and, if a GPU rounds what passes between its ops, the baselines to verify it with."""
    if platform.name != "cuda":
        constants = Constants(plan.tensors, read, limits.max_seq_len, plan.coded, packed)
        return platform.load(plan, constants, limits, communicator), None
    from autodeploy.backends.cuda.reference.baselines import Baselines, DtypeRecordingConstants  # It imports Triton.

    constants = DtypeRecordingConstants(plan.tensors, read, limits.max_seq_len, plan.coded, packed)
    program: Any = platform.load(plan, constants, limits, communicator)
    if program.precision == torch.float32:
        return program, None
    return program, Baselines(program, constants)


def share_sampled(communicator: Communicator, sampled: Tensor) -> Tensor:
    """Returns the driver's last sampled tokens on every rank's device, and makes no host wait for them.

    It is an all-reduce, so the workers pass zeros.
    """
    return communicator.all_reduce(sampled.float().unsqueeze(0))[0].int()

"""What depends on the device: its defaults, its dtypes, its free memory, and the program that runs on it."""

import importlib
from typing import Any

import torch

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.placement import RankPlacement
from autodeploy.errors import DeploymentError, OptionError, describe
from autodeploy.platforms.base import Platform
from autodeploy.platforms.cpu import CpuPlatform
from autodeploy.platforms.cuda import CudaPlatform


def choose_platform(
    args: LlmArgs,
    stored_dtype: torch.dtype,
    cache_defaults: dict[str, Any],
    placement: RankPlacement,
    taken_bytes: int = 0,
) -> Platform:
    """Returns the platform of the rank that calls it.

    Args:
        args: The user's options.
        stored_dtype: The dtype of most weights in the checkpoint.
        cache_defaults: The model's own defaults for the fields of `KvCacheConfig`.
        placement: This rank's device, and its share of the host.
        taken_bytes: What a draft model holds on the device. It counts towards `gpu_memory_utilization`.

    Raises:
        OptionError: The device is missing, or cannot do what the options ask.
        DeploymentError: Triton does not work, or less of a GPU is free than `gpu_memory_utilization` asks for.
    """
    platform: Platform
    if placement.device == "cpu":
        platform = CpuPlatform(args, stored_dtype, cache_defaults, placement)
    else:
        gpu = open_gpu(placement.device, args.mode != "transformers")
        platform = CudaPlatform(args, stored_dtype, cache_defaults, placement, gpu)
    if args.gpu_memory_utilization:
        platform.limit_memory(args.gpu_memory_utilization, taken_bytes)
    return platform


def open_gpu(device: str, needs_triton: bool) -> Gpu:
    """Returns the GPU of that name, after checking that it exists and that Triton can compile for it."""
    num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = torch.device(device).index or 0
    if index >= num_gpus:
        raise OptionError(
            f"device={device!r}, but PyTorch sees {num_gpus} GPUs. Check the driver and the build of PyTorch."
        )
    if needs_triton:
        _check_triton()
    return Gpu(device)


def _check_triton() -> None:
    try:
        triton = importlib.import_module("triton")
        triton.runtime.driver.active.get_current_target()  # It compiles a helper first.
    except Exception as error:
        raise DeploymentError(
            f"Triton does not work ({describe(error)}). It must be installed, and needs a C compiler and Python's"
            ' headers. Or pass device="cpu".'
        ) from error

"""What depends on the device: its defaults, its types, its memory, and the program that runs on it."""

import importlib
from typing import Any

import torch

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.config.llm_args import KvCacheConfig, LlmArgs
from autodeploy.distributed.placement import RankPlacement
from autodeploy.errors import DeploymentError, OptionError, describe
from autodeploy.platforms.base import Platform
from autodeploy.platforms.cpu import CpuPlatform
from autodeploy.platforms.cuda import CudaPlatform


def open_gpu(args: LlmArgs) -> Gpu:
    device = args.device
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (torch.device(device).index or 0) >= count:
        raise OptionError(
            f"device={device!r}, but PyTorch sees {count} GPUs. Check the driver and the build of PyTorch."
        )
    try:
        if args.mode != "transformers":
            importlib.import_module("triton").runtime.driver.active.get_current_target()  # It compiles a helper first.
    except Exception as error:
        raise DeploymentError(
            f"Triton does not work ({describe(error)}). It must be installed, and needs a C compiler and Python's"
            ' headers. Or pass device="cpu".'
        ) from error
    return Gpu(device)


def choose_target(
    args: LlmArgs, stored_dtype: torch.dtype, cache_defaults: dict[str, Any], place: RankPlacement
) -> Platform:
    cache = KvCacheConfig(**cache_defaults | args.kv_cache_config.model_dump(exclude_unset=True))
    args = place.applied_to(args).model_copy(update={"kv_cache_config": cache})
    if place.device == "cpu":
        return CpuPlatform(args, stored_dtype, place.most_bytes)
    return CudaPlatform(args, stored_dtype, open_gpu(args))

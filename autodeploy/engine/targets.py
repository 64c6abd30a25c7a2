"""What depends on the device: its defaults, its types, its memory, and the program that runs on it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autodeploy.args import KvCacheConfig, LlmArgs
from autodeploy.backends.program import Limits, Program, aligned
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.engine import machine
from autodeploy.errors import OptionError
from autodeploy.plan import Node, Plan

logger = logging.getLogger(__name__)


class Target(ABC):
    args: LlmArgs  # With the device's defaults filled in.
    default_num_tokens: int
    weight_dtype: torch.dtype | None  # What weights are rounded to, if anything.
    held_dtype: torch.dtype  # What most of them take in memory.
    cache_dtype: torch.dtype
    can_hold_narrower: bool

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def load(self, plan: Plan, constants: Callable[[Node], Tensor], limits: Limits) -> Program: ...


def _with_defaults(args: LlmArgs, device: str, batch_size: int, fraction: float, overlap: bool) -> LlmArgs:
    cache = args.kv_cache_config
    if (page_size := aligned(cache.tokens_per_block)) != cache.tokens_per_block:
        logger.info("tokens_per_block is rounded up to %d, which changes no result.", page_size)
    update = {"tokens_per_block": page_size, "free_gpu_memory_fraction": cache.free_gpu_memory_fraction or fraction}
    return args.model_copy(
        update={
            "device": device,
            "num_threads": args.num_threads or machine.usable_threads(),
            "max_batch_size": args.max_batch_size or batch_size,
            "kv_cache_config": cache.model_copy(update=update),
            "disable_overlap_scheduler": not overlap
            if args.disable_overlap_scheduler is None
            else args.disable_overlap_scheduler,
        }
    )


class CpuTarget(Target):
    """Activations are float32 whatever the weights are, so a 16-bit checkpoint gives float32 answers as it is."""

    def __init__(self, args: LlmArgs, stored_dtype: torch.dtype) -> None:
        from autodeploy.backends.cpu.select import select_library

        # The host is the device, so working a step ahead would only delay each token.
        self.args = _with_defaults(args, "cpu", batch_size=64, fraction=0.5, overlap=False)
        self.default_num_tokens = 512
        self.library = None if args.compile_backend == "torch-simple" else select_library()
        self.weight_dtype = getattr(torch, args.dtype) if args.dtype in ("float16", "bfloat16") else None
        self.held_dtype = (self.weight_dtype or stored_dtype) if self.library else torch.float32
        self.can_hold_narrower = bool(self.library) and self.held_dtype.itemsize > 2
        if args.kv_cache_config.dtype == "bfloat16":
            raise OptionError(
                "On a CPU, kv_cache_config.dtype is float32 or float16, which is as small and more exact."
            )
        is_exact = args.dtype == "float32" or (self.weight_dtype or stored_dtype).itemsize > 2
        automatic = "float32" if is_exact else "float16"
        self.cache_dtype = getattr(
            torch, automatic if args.kv_cache_config.dtype == "auto" else args.kv_cache_config.dtype
        )
        hints = {
            "attn_backend": args.attn_backend not in ("auto", "torch"),
            "compile_backend": args.compile_backend in ("torch-compile", "torch-opt"),
            "cuda_graph_batch_sizes": args.cuda_graph_batch_sizes,
            "cuda_graph_config": args.cuda_graph_config,
        }
        for name in filter(hints.get, hints):
            logger.info("%s tunes a GPU. On a CPU the replay plan runs.", name)

    def free_memory(self) -> int:
        return machine.available_memory()

    def load(self, plan: Plan, constants: Callable[[Node], Tensor], limits: Limits) -> Program:
        from autodeploy.backends.cpu.replay import ReplayProgram

        if self.library is None:
            return PyTorchProgram(plan, constants, limits)
        in_pytorch = ["paged_attention"] if self.args.attn_backend == "torch" else []
        return ReplayProgram(plan, constants, limits, self.library, in_pytorch)


def choose_target(args: LlmArgs, stored_dtype: torch.dtype, cache_defaults: dict[str, Any]) -> Target:
    cache = KvCacheConfig(**cache_defaults | args.kv_cache_config.model_dump(exclude_unset=True))
    args = args.model_copy(update={"kv_cache_config": cache})
    if args.device.startswith("cuda"):
        raise OptionError(f"device={args.device!r} is not supported. Use 'cpu'.")
    return CpuTarget(args, stored_dtype)

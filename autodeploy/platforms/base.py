"""The interface between the loader and a device."""

import gc
import logging
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch

from autodeploy.backends.encoder_kernels import EncoderKernels
from autodeploy.backends.program import Limits, Program, aligned
from autodeploy.config.engine_config import CacheConfig
from autodeploy.config.llm_args import KvCacheConfig, LlmArgs
from autodeploy.core.report import RankReport
from autodeploy.distributed.placement import RankPlacement
from autodeploy.ops.collective import Communicator
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan
from autodeploy.utils.heap import trim_heap
from autodeploy.utils.tensors import release_freed

if TYPE_CHECKING:
    from autodeploy.backends.cpu.library import Library

logger = logging.getLogger(__name__)


class Platform(ABC):
    """One rank's device. It fills in the options whose defaults depend on the device, and loads a plan onto it."""

    # The defaults of a kind of device.
    name: str  # "cpu" or "cuda".
    default_batch_size: int
    default_num_tokens: int
    default_cache_fraction: float
    overlaps_by_default: bool
    spare_states: int  # Recurrent states that a program keeps for padding.

    # What a subclass works out from the options and the checkpoint.
    device: torch.device
    weight_dtype: torch.dtype | None  # What weights are rounded to, if anything.
    held_dtype: torch.dtype  # What most of them take in memory.
    cache_dtype: torch.dtype
    can_hold_narrower: bool  # Whether a 16-bit dtype would make the weights smaller.
    library: "Library | None" = None  # The C kernels.

    def __init__(self, args: LlmArgs, cache_defaults: dict[str, Any], placement: RankPlacement) -> None:
        self.args = args  # As the user gave them.
        self.placement = placement
        self.num_threads = placement.num_threads(args.num_threads)
        self.max_batch_size = args.max_batch_size or self.default_batch_size  # Sizing may settle for less.
        self.cache = _resolve_cache(args, cache_defaults, self.default_cache_fraction)
        self.disable_overlap_scheduler = _is_overlap_disabled(args, self.overlaps_by_default)

    @abstractmethod
    def free_memory(self) -> int:
        """Returns the bytes that this rank can still allocate on the device."""

    @abstractmethod
    def limit_memory(self, share: float, taken_bytes: int) -> None:
        """Applies `gpu_memory_utilization`, by lowering what `free_memory` returns from now on.

        Args:
            share: The fraction of the device's total memory that the engine may take.
            taken_bytes: What a draft model has taken of that already.
        """

    @abstractmethod
    def load(self, plan: Plan, constants: Constants, limits: Limits, communicator: Communicator | None) -> Program:
        """Reads the weights and returns the program that runs the plan. Call `allocate_cache` before it runs.

        Args:
            plan: This rank's plan.
            constants: The source of the plan's weights and tables.
            limits: The largest step, and the largest cache.
            communicator: The collectives of the tensor-parallel group, or None for a single rank.
        """

    @abstractmethod
    def encoder_kernels(self) -> EncoderKernels | None:
        """Returns new kernels for a vision encoder, or None if this platform runs plans in PyTorch."""

    def free_for_cache(self, program: Any) -> int | None:
        """Returns the bytes that a loaded program leaves for the KV cache, or None if it has its cache already."""
        return None

    def allocate_cache(self, program: Any, num_blocks: int) -> None:  # noqa: B027
        """Gives a loaded program its KV cache, which makes it ready to run."""

    def rank_report(self, program: Program) -> RankReport:
        """Describes this rank for `Report.ranks`."""
        return RankReport(
            rank=self.placement.rank,
            host=self.placement.host.split()[0],
            pid=self.placement.pid,
            device=str(self.device),
            threads=self.num_threads,
            weight_bytes=program.weight_bytes,
        )

    def release(self, collect_garbage: bool = True) -> None:
        """Returns to the system the memory that a stage of start-up has freed. glibc would keep it.

        Args:
            collect_garbage: Whether to collect reference cycles first, which takes 0.2 s. Only a run of the model's
                own code leaves cycles that hold tensors.
        """
        if collect_garbage:
            gc.collect()
        release_freed()
        trim_heap()


def gpu_options(args: LlmArgs) -> list[str]:
    """Returns the names of the options that are set and that tune graph mode on a GPU."""
    is_set = {
        "attn_backend": args.attn_backend not in ("auto", "torch"),
        "compile_backend": args.compile_backend in ("torch-compile", "torch-opt"),
        "cuda_graph_batch_sizes": bool(args.cuda_graph_batch_sizes),
        "cuda_graph_config": bool(args.cuda_graph_config),
    }
    return [name for name in is_set if is_set[name]]


def _resolve_cache(args: LlmArgs, model_defaults: dict[str, Any], default_fraction: float) -> CacheConfig:
    """Merges the cache's options. The user's come first, then the model's defaults, then the platform's."""
    explicit = args.kv_cache_config.model_dump(exclude_unset=True)
    options = KvCacheConfig(**model_defaults | explicit)
    block_size = aligned(options.tokens_per_block)
    if block_size != options.tokens_per_block:
        logger.info("tokens_per_block is rounded up to %d, which changes no result.", block_size)
    dtype = options.dtype
    if dtype == "fp8":
        logger.info("The 8-bit KV cache holds int8 with a scale for each token and head, which is more exact than fp8.")
        dtype = "int8"
    return CacheConfig(
        block_size=block_size,
        memory_fraction=options.free_gpu_memory_fraction or default_fraction,
        max_tokens=options.max_tokens,
        max_bytes=options.max_gpu_total_bytes or None,
        dtype=dtype,
        enable_block_reuse=options.enable_block_reuse,
        enable_partial_reuse=options.enable_partial_reuse,
    )


def _is_overlap_disabled(args: LlmArgs, overlaps_by_default: bool) -> bool:
    if args.speculative_config:  # A draft needs the tokens of the step before.
        return True
    if args.disable_overlap_scheduler is None:
        return not overlaps_by_default
    return args.disable_overlap_scheduler

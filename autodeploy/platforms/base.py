"""What a deployment asks of its device."""

import ctypes
import gc
import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from autodeploy.backends.program import Limits, Program, aligned
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import RankReport
from autodeploy.distributed.placement import RankPlacement
from autodeploy.ops.collective import Communicator
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan

if TYPE_CHECKING:
    from autodeploy.backends.cpu.library import Library

logger = logging.getLogger(__name__)


class Platform(ABC):
    name: str
    args: LlmArgs  # With the device's defaults filled in.
    device: torch.device
    default_num_tokens: int
    spare_states: int  # Recurrent states that a program keeps for padding.
    weight_dtype: torch.dtype | None  # What weights are rounded to, if anything.
    held_dtype: torch.dtype  # What most of them take in memory.
    cache_dtype: torch.dtype
    can_hold_narrower: bool
    library: "Library | None" = None  # Of the C kernels.
    has_run_module = True

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def load(self, plan: Plan, constants: Constants, limits: Limits, communicator: Communicator | None) -> Program: ...

    def free_for_cache(self, program: Any) -> int | None:
        """The bytes that a loaded program leaves. None where it has its final cache already."""
        return None

    def allocate_cache(self, program: Any, num_blocks: int) -> None:  # noqa: B027
        """Makes a loaded program ready to run."""

    def rank_report(self, place: RankPlacement, program: Program) -> RankReport:
        host = place.host.split()[0]
        threads = self.args.num_threads or 1
        return RankReport(place.rank, host, place.pid, str(self.device), threads, program.weight_bytes)

    def release(self) -> None:
        """Gives the system back what a stage left behind. glibc would keep it."""
        if self.has_run_module:  # Nothing else leaves cycles that hold tensors, and a collection takes 0.2 s.
            gc.collect()
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


def gpu_options(args: LlmArgs) -> list[str]:
    """The options that are set and tune the graph on a GPU."""
    is_set = {
        "attn_backend": args.attn_backend not in ("auto", "torch"),
        "compile_backend": args.compile_backend in ("torch-compile", "torch-opt"),
        "cuda_graph_batch_sizes": args.cuda_graph_batch_sizes,
        "cuda_graph_config": args.cuda_graph_config,
    }
    return list(filter(is_set.get, is_set))


def with_defaults(args: LlmArgs, device: str, batch_size: int, fraction: float, overlap: bool) -> LlmArgs:
    cache = args.kv_cache_config
    if (block_size := aligned(cache.tokens_per_block)) != cache.tokens_per_block:
        logger.info("tokens_per_block is rounded up to %d, which changes no result.", block_size)
    if args.disable_overlap_scheduler is not None:
        overlap = not args.disable_overlap_scheduler
    if cache.dtype == "fp8":
        logger.info("The 8-bit KV cache holds int8 with a scale for each token and head, which is more exact than fp8.")
        cache = cache.model_copy(update={"dtype": "int8"})
    update = {"tokens_per_block": block_size, "free_gpu_memory_fraction": cache.free_gpu_memory_fraction or fraction}
    return args.model_copy(
        update={
            "device": device,
            "max_batch_size": args.max_batch_size or batch_size,
            "kv_cache_config": cache.model_copy(update=update),
            "disable_overlap_scheduler": not overlap,
        }
    )

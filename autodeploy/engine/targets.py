"""What depends on the device: its defaults, its types, its memory, and the program that runs on it."""

import importlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autodeploy.args import CudaGraphConfig, KvCacheConfig, LlmArgs
from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.program import Limits, Program, aligned
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.engine import machine
from autodeploy.engine.sizing import out_of_memory
from autodeploy.errors import DeploymentError, OptionError, describe
from autodeploy.graph import verify
from autodeploy.plan import Node, Plan

logger = logging.getLogger(__name__)


class Target(ABC):
    name: str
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

    def settle_cache(self, program: Program, most_pages: int, count_pages: Callable[[int], int]) -> int:
        """Gives a loaded program its final cache. `count_pages` says how many pages so many free bytes allow."""
        return most_pages


def _with_defaults(args: LlmArgs, device: str, batch_size: int, fraction: float, overlap: bool) -> LlmArgs:
    cache = args.kv_cache_config
    if (page_size := aligned(cache.tokens_per_block)) != cache.tokens_per_block:
        logger.info("tokens_per_block is rounded up to %d, which changes no result.", page_size)
    if args.disable_overlap_scheduler is not None:
        overlap = not args.disable_overlap_scheduler
    update = {"tokens_per_block": page_size, "free_gpu_memory_fraction": cache.free_gpu_memory_fraction or fraction}
    return args.model_copy(
        update={
            "device": device,
            "num_threads": args.num_threads or machine.usable_threads(),
            "max_batch_size": args.max_batch_size or batch_size,
            "kv_cache_config": cache.model_copy(update=update),
            "disable_overlap_scheduler": not overlap,
        }
    )


class CpuTarget(Target):
    """Activations are float32 whatever the weights are, so a 16-bit checkpoint gives float32 answers as it is."""

    name, default_num_tokens = "cpu", 512

    def __init__(self, args: LlmArgs, stored_dtype: torch.dtype) -> None:
        # The host is the device, so working a step ahead would only delay each token.
        self.args = _with_defaults(args, "cpu", batch_size=64, fraction=0.5, overlap=False)
        self.library = None
        if args.compile_backend != "torch-simple":
            from autodeploy.backends.cpu.select import select_library

            self.library = select_library()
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
        if self.library is None:
            return PyTorchProgram(plan, constants, limits)
        from autodeploy.backends.cpu.replay import ReplayProgram

        in_pytorch = ["paged_attention"] if self.args.attn_backend == "torch" else []
        with out_of_memory("loading the model", "max_num_tokens, max_batch_size or kv_cache_config.max_tokens"):
            return ReplayProgram(plan, constants, limits, self.library, in_pytorch)


class CudaTarget(Target):
    """Weights, activations and the cache share one type. Sums and norms are float32 inside the kernels."""

    name, default_num_tokens = "cuda", 8192

    def __init__(self, args: LlmArgs, stored_dtype: torch.dtype) -> None:
        self.gpu = open_gpu(args.device)
        self.args = _with_defaults(args, str(self.gpu.device), batch_size=256, fraction=0.9, overlap=True)
        stored_dtype = stored_dtype if stored_dtype.itemsize <= 4 else torch.float32
        self.weight_dtype = self.held_dtype = stored_dtype if args.dtype == "auto" else getattr(torch, args.dtype)
        cache_dtype = args.kv_cache_config.dtype
        self.cache_dtype = self.held_dtype if cache_dtype == "auto" else getattr(torch, cache_dtype)
        self.can_hold_narrower = self.held_dtype.itemsize > 2
        if torch.bfloat16 in (self.held_dtype, self.cache_dtype) and not self.gpu.has_bfloat16:
            raise OptionError('This GPU has no bfloat16. Pass dtype="float16", or device="cpu".')
        if args.attn_backend in ("flashinfer", "trtllm"):
            logger.info("attn_backend=%r selects the Triton kernel, which is the fastest here.", args.attn_backend)

    def free_memory(self) -> int:
        return self.gpu.free_memory()

    def load(self, plan: Plan, constants: Callable[[Node], Tensor], limits: Limits) -> Program:
        from autodeploy.backends.cuda.program import CudaProgram

        inductor = self.args.compile_backend in ("torch-compile", "torch-opt")
        with out_of_memory("loading the model", "max_batch_size or max_seq_len, or use a narrower dtype"):
            return CudaProgram(
                plan, constants, limits, self.gpu, self.held_dtype, self.args.attn_backend != "torch", inductor
            )

    def settle_cache(self, program: Any, most_pages: int, count_pages: Callable[[int], int]) -> int:
        sizes, config = self.graph_sizes(), self.args.cuda_graph_config
        with out_of_memory("running the largest step", "max_num_tokens or max_batch_size"):
            step_bytes, decode_bytes = program.measure_step(), program.measure_step(decodes=sizes[-1]) if sizes else 0
        num_pages = min(most_pages, count_pages(self.free_memory() - step_bytes - decode_bytes))  # Graphs keep theirs.
        with out_of_memory("allocating the KV cache and the CUDA graphs", "kv_cache_config.free_gpu_memory_fraction"):
            program.allocate_cache(
                max(num_pages, verify.NUM_PAGES), sizes, pads=config is None or config.enable_padding
            )
        return num_pages

    def graph_sizes(self) -> list[int]:
        """The batch sizes that get a CUDA graph. By default padding adds at most 7 rows, or an eighth of the batch."""
        args, config = self.args, self.args.cuda_graph_config or CudaGraphConfig()
        if args.compile_backend not in ("torch-cudagraph", "torch-opt"):
            return []
        if args.attn_backend == "torch":
            logger.info("attn_backend='torch' reads lengths on the host, so no CUDA graphs are captured.")
            return []
        largest = min(
            filter(None, (args.max_batch_size, args.max_num_tokens or self.default_num_tokens, config.max_batch_size))
        )
        default = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, largest, 32), largest]
        return sorted({min(size, largest) for size in config.batch_sizes or args.cuda_graph_batch_sizes or default})


def open_gpu(device: str) -> Gpu:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (torch.device(device).index or 0) >= count:
        raise OptionError(
            f"device={device!r}, but PyTorch sees {count} GPUs. Check the driver and the build of PyTorch."
        )
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()  # It compiles a helper first.
    except Exception as error:
        raise DeploymentError(
            f"Triton does not work ({describe(error)}). It must be installed, and needs a C compiler and Python's"
            ' headers. Or pass device="cpu".'
        ) from error
    return Gpu(device)


def choose_target(args: LlmArgs, stored_dtype: torch.dtype, cache_defaults: dict[str, Any]) -> Target:
    cache = KvCacheConfig(**cache_defaults | args.kv_cache_config.model_dump(exclude_unset=True))
    device = args.device if args.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    args = args.model_copy(update={"kv_cache_config": cache, "device": device})
    return (CpuTarget if device == "cpu" else CudaTarget)(args, stored_dtype)

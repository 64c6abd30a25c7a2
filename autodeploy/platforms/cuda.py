"""The CUDA platform."""

import logging
from dataclasses import replace
from typing import Any

import torch

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.encoder_kernels import EncoderKernels
from autodeploy.backends.program import Limits, Program
from autodeploy.config.llm_args import CudaGraphConfig, LlmArgs
from autodeploy.core.report import size_text
from autodeploy.distributed.placement import RankPlacement
from autodeploy.errors import NotEnoughMemoryError, OptionError
from autodeploy.graph import probe
from autodeploy.ops.collective import Communicator
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan
from autodeploy.platforms.base import Platform
from autodeploy.utils.oom import out_of_memory

logger = logging.getLogger(__name__)


class CudaPlatform(Platform):
    """An NVIDIA GPU, on which a plan runs in Triton kernels and CUDA graphs.

    Weights, activations and the KV cache share one dtype. Sums and norms are float32 inside the kernels.
    """

    name = "cuda"
    default_batch_size = 256
    default_num_tokens = 8192
    default_cache_fraction = 0.9
    overlaps_by_default = True
    spare_states = 1

    def __init__(
        self,
        args: LlmArgs,
        stored_dtype: torch.dtype,
        cache_defaults: dict[str, Any],
        placement: RankPlacement,
        gpu: Gpu,
    ) -> None:
        super().__init__(args, cache_defaults, placement)
        self.gpu = gpu
        self._untouched_bytes = 0  # Free memory beyond `gpu_memory_utilization`.
        self.device = gpu.device
        self.held_dtype = _choose_dtype(args.dtype, stored_dtype)
        self.weight_dtype = self.held_dtype
        self.cache_dtype = self.held_dtype
        if self.cache.dtype != "auto":
            self.cache_dtype = getattr(torch, self.cache.dtype)
        self.can_hold_narrower = self.held_dtype.itemsize > 2
        if torch.bfloat16 in (self.held_dtype, self.cache_dtype) and not self.gpu.has_bfloat16:
            raise OptionError('This GPU has no bfloat16. Pass dtype="float16", or device="cpu".')
        if args.attn_backend in ("flashinfer", "trtllm"):
            logger.info("attn_backend=%r selects the Triton kernel, since that library is not used.", args.attn_backend)

    def release(self, collect_garbage: bool = True) -> None:
        super().release(collect_garbage)
        self.gpu.release()

    def free_memory(self) -> int:
        return max(0, self.gpu.free_memory() - self._untouched_bytes)

    def limit_memory(self, share: float, taken_bytes: int) -> None:
        """As in vLLM, the share must be free, and the KV cache gets all that the model and its steps leave of it."""
        allowed_bytes = int(share * self.gpu.total_memory()) - taken_bytes
        free_bytes = self.gpu.free_memory()
        if free_bytes < allowed_bytes:
            raise NotEnoughMemoryError(
                f"gpu_memory_utilization={share} asks for {size_text(allowed_bytes)} of {self.device}, and"
                f" {size_text(free_bytes)} is free. Lower it, or leave it unset."
            )
        self._untouched_bytes = free_bytes - allowed_bytes
        self.cache = replace(self.cache, memory_fraction=self.args.kv_cache_config.free_gpu_memory_fraction or 1.0)

    def load(self, plan: Plan, constants: Constants, limits: Limits, communicator: Communicator | None) -> Program:
        from autodeploy.backends.cuda.program import CudaProgram
        from autodeploy.backends.cuda.self_test.sampler import choose_sampler
        from autodeploy.backends.cuda.self_test.selection import choose_kernels

        uses_triton_attention = self.args.attn_backend != "torch"
        uses_inductor = self.args.compile_backend in ("torch-compile", "torch-opt")
        with out_of_memory("loading the model", "max_batch_size or max_seq_len, or use a narrower dtype"):
            program = CudaProgram(
                plan,
                constants,
                limits,
                self.gpu,
                self.held_dtype,
                uses_triton_attention,
                uses_inductor,
                communicator,
            )
        # Under Triton's interpreter the self-test takes minutes, so a stand-in for the GPU has to ask for it.
        if getattr(self.gpu, "compares_kernels", self.device.type == "cuda"):
            with out_of_memory("checking the kernels", "max_num_tokens or max_batch_size"):
                choose_kernels(program, plan, constants)
                choose_sampler(program)
        return program

    def encoder_kernels(self) -> EncoderKernels:
        from autodeploy.backends.cuda.encoder_kernels import CudaEncoderKernels

        return CudaEncoderKernels(self.gpu, self.held_dtype)

    def free_for_cache(self, program: Any) -> int:
        sizes = self.graph_sizes(program.limits.max_batch_size)
        with out_of_memory("running the largest step", "max_num_tokens or max_batch_size"):
            step_bytes = program.measure_step()
            decode_bytes = program.measure_step(decodes=sizes[-1]) if sizes else 0
        return self.free_memory() - step_bytes - decode_bytes  # CUDA graphs keep the memory of their step.

    def allocate_cache(self, program: Any, num_blocks: int) -> None:
        sizes = self.graph_sizes(program.limits.max_batch_size)
        config = self.args.cuda_graph_config or CudaGraphConfig()
        with out_of_memory("allocating the KV cache and the CUDA graphs", "kv_cache_config.free_gpu_memory_fraction"):
            program.allocate_cache(max(num_blocks, probe.NUM_BLOCKS), sizes, pads=config.enable_padding)

    def graph_sizes(self, max_batch_size: int) -> list[int]:
        """Returns the batch sizes that get a CUDA graph, in ascending order."""
        args = self.args
        if args.compile_backend not in ("torch-cudagraph", "torch-opt"):
            return []
        if args.attn_backend == "torch":
            logger.info("attn_backend='torch' reads lengths on the host, so no CUDA graphs are captured.")
            return []
        config = args.cuda_graph_config or CudaGraphConfig()
        limits = (max_batch_size, args.max_num_tokens or self.default_num_tokens, config.max_batch_size)
        largest = min(limit for limit in limits if limit)
        sizes = config.batch_sizes or args.cuda_graph_batch_sizes or _default_graph_sizes(largest)
        return sorted({min(size, largest) for size in sizes})


def _choose_dtype(requested: str, stored_dtype: torch.dtype) -> torch.dtype:
    if requested != "auto":
        return getattr(torch, requested)
    if stored_dtype.itemsize > 4:
        return torch.float32
    return stored_dtype


def _default_graph_sizes(largest: int) -> list[int]:
    """Returns sizes between which padding adds at most 7 rows, or an eighth of the batch."""
    sizes = [1, 2, 4]
    sizes += range(8, 128, 8)
    sizes += range(128, 256, 16)
    sizes += range(256, largest, 32)
    sizes.append(largest)
    return sizes

"""The CPU platform."""

import logging
from dataclasses import replace
from typing import Any

import psutil
import torch

from autodeploy.backends.encoder_kernels import EncoderKernels
from autodeploy.backends.program import Limits, Program
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.placement import RankPlacement
from autodeploy.errors import OptionError
from autodeploy.ops.collective import Communicator
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan
from autodeploy.platforms.base import Platform, gpu_options
from autodeploy.utils import resources
from autodeploy.utils.oom import out_of_memory

logger = logging.getLogger(__name__)


class CpuPlatform(Platform):
    """A CPU, on which a plan runs in the C kernels, or in PyTorch without them.

    Between ops all values are float32. Unless the dtype is float32, matmuls and the KV cache may use 16 bits.
    """

    name = "cpu"
    default_batch_size = 64
    default_num_tokens = 512
    default_cache_fraction = 0.5
    overlaps_by_default = False  # The host is the device, so working a step ahead would only delay each token.
    spare_states = 0
    device = torch.device("cpu")

    def __init__(
        self, args: LlmArgs, stored_dtype: torch.dtype, cache_defaults: dict[str, Any], placement: RankPlacement
    ) -> None:
        super().__init__(args, cache_defaults, placement)
        self._most_bytes = placement.most_bytes  # The size that the process may grow to, if anything limits it.
        if self.cache.dtype == "bfloat16":
            raise OptionError(
                "On a CPU, kv_cache_config.dtype is float32, int8, or float16, which is as small and more exact."
            )
        if args.compile_backend != "torch-simple":
            from autodeploy.backends.cpu.select import select_library

            self.library = select_library()

        self.weight_dtype = None
        if args.dtype in ("float16", "bfloat16"):
            self.weight_dtype = getattr(torch, args.dtype)
        served_dtype = self.weight_dtype or stored_dtype
        self.held_dtype = served_dtype if self.library else torch.float32
        self.can_hold_narrower = bool(self.library) and self.held_dtype.itemsize > 2

        is_exact = args.dtype == "float32" or served_dtype.itemsize > 2
        self._may_use_int16 = not is_exact and self.library is not None and self.library.prefers_int16
        self.cache_dtype = self._choose_cache_dtype(is_exact)
        for name in gpu_options(args):
            logger.info("%s tunes a GPU, and does nothing on a CPU.", name)

    def _choose_cache_dtype(self, is_exact: bool) -> torch.dtype:
        if self.cache.dtype != "auto":
            return getattr(torch, self.cache.dtype)
        if is_exact:
            return torch.float32
        if self._may_use_int16 and self.args.attn_backend != "torch":  # Only the C kernel of attention reads int16.
            return torch.int16
        return torch.float16

    def free_memory(self) -> int:
        free_bytes = resources.available_memory()
        if self._most_bytes is None:
            return free_bytes
        used_bytes = psutil.Process().memory_info().rss
        return min(free_bytes, max(0, self._most_bytes - used_bytes))

    def limit_memory(self, share: float, taken_bytes: int) -> None:
        """Sets only an upper bound. The cache keeps to its fraction, since other programs need a host's memory too."""
        allowed_bytes = int(share * resources.total_memory()) // self.placement.ranks_on_host - taken_bytes
        most_bytes = psutil.Process().memory_info().rss + allowed_bytes
        self._most_bytes = min(most_bytes, self._most_bytes or most_bytes)

    def encoder_kernels(self) -> EncoderKernels | None:
        if self.library is None:
            return None
        from autodeploy.backends.cpu.encoder_kernels import CpuEncoderKernels

        return CpuEncoderKernels(self.library, self.num_threads, self._may_use_int16)

    def load(self, plan: Plan, constants: Constants, limits: Limits, communicator: Communicator | None) -> Program:
        if self.library is None:
            return PyTorchProgram(plan, constants, limits, communicator=communicator)
        from autodeploy.backends.cpu.lowering import takes_int16_cache
        from autodeploy.backends.cpu.program import CpuProgram

        if limits.cache_dtype == torch.int16 and not takes_int16_cache(plan, self.library):
            limits = replace(limits, cache_dtype=torch.float16)
        self.cache_dtype = limits.cache_dtype  # Both types are of one size, so the memory plan holds.
        in_pytorch = ["paged_attention", "paged_compressed_attention"] if self.args.attn_backend == "torch" else []
        with out_of_memory("loading the model", "max_num_tokens, max_batch_size or kv_cache_config.max_tokens"):
            return CpuProgram(
                plan,
                constants,
                limits,
                self.library,
                in_pytorch,
                communicator,
                self._may_use_int16,
                may_round_inputs=self.args.dtype != "float32",
            )

"""Lists the kernels that can run each op on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.inductor import PIECE_OPS
from autodeploy.backends.cuda.kernels import attention, dense, matmul_dispatch, moe, recurrent, rope, sinusoids
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight


def candidates(
    gpu: Gpu, dtype: torch.dtype, triton_attention: bool, max_seq_len: int, matrices: Sequence[GpuQuantizedWeight] = ()
) -> dict[str, list[Callable[..., Any]]]:
    """Returns the launchers of each op that has a Triton kernel. A launcher is a function of the op's operands.

    Args:
        gpu: The device, whose properties decide tile sizes and the use of FP8.
        dtype: The type of the activations.
        triton_attention: If false, attention is left out, and so runs on its PyTorch definition.
        max_seq_len: The longest context that an indexer scores, or 0 if there is none.
        matrices: The plan's quantized weights.

    Returns:
        For each op, the tuned launcher and then its fallbacks. The self-test takes the first that works. A launcher
        that quantizes its activations to FP8 has `rounds_inputs` set.
    """
    launchers: dict[str, list[Callable[..., Any]]] = {
        "activate": [dense.activate],
        "norm": [dense.norm],
        "add_norm": [dense.norm],
        "add": [partial(dense.broadcast, torch.add)],
        "mul": [partial(dense.broadcast, torch.mul)],
        "gather": [dense.gather],
        "sinusoids": [sinusoids.sinusoids],
        "rope": [rope.rope],
        "write_cache": [rope.write_cache],
    }
    launchers |= matmul_dispatch.candidates(gpu, dtype, matrices)
    launchers |= moe.candidates(gpu)
    launchers |= recurrent.candidates(gpu)
    if triton_attention:
        launchers |= attention.candidates(gpu, max_seq_len)
    for op, function in PIECE_OPS.items():
        launchers[op] = [function]
    return launchers

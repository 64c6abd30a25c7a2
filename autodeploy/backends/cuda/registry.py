"""Which kernels can run each op on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.inductor import PIECE_OPS
from autodeploy.backends.cuda.kernels import attention, dense, matmul_dispatch, moe, recurrent, rope
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight


def candidates(
    gpu: Gpu, dtype: torch.dtype, triton_attention: bool, matrices: Sequence[GpuQuantizedWeight] = ()
) -> dict[str, list[Callable[..., Any]]]:
    """For each op, launchers that take its operands. The tuned one comes first, and plainer ones follow.

    `matrices` are the plan's quantized weights. A launcher that rounds its inputs to FP8 has `rounds_inputs` set.
    """
    return {
        "activate": [dense.activate],
        "norm": [dense.norm],
        "add_norm": [dense.norm],
        "add": [partial(dense.broadcast, torch.add)],
        "mul": [partial(dense.broadcast, torch.mul)],
        "gather": [dense.gather],
        "rope": [rope.rope],
        "write_cache": [rope.write_cache],
        **matmul_dispatch.candidates(gpu, dtype, matrices),
        **moe.candidates(gpu),
        **recurrent.candidates(gpu),
        **(attention.candidates(gpu) if triton_attention else {}),
        **{op: [function] for op, function in PIECE_OPS.items()},
    }

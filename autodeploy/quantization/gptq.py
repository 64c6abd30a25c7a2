"""Quantizes to `int4_nl` with error feedback: the method of GPTQ (Frantar and others, 2022).

Each input's rounding error is made up for by the weights of the inputs after it, as far as they are correlated.
"""

import torch
from torch import Tensor

from autodeploy.quantization.levels import codes_near, levels_of
from autodeploy.quantization.quantize import GROUP_SIZE, RoundGroups, check_scales, in_groups, input_scales_for
from autodeploy.quantization.quantized_weight import QuantizedWeight

_DAMPING = 0.1  # Added to the diagonal, in units of its mean. It keeps the weights from fitting one text.
_SIZE = GROUP_SIZE["int4_nl"]
_BLOCK = 8 * _SIZE  # Inputs whose errors go to the later ones in one matmul.


class InputStatistics:
    """What GPTQ needs to know of some inputs. Matrices that multiply the same inputs share it.

    Args:
        x: [tokens, inputs].

    Attributes:
        input_scales: For the matrices.
        feedback: [inputs, inputs], upper triangular. Row k is how an error at input k moves the later weights.
    """

    def __init__(self, x: Tensor) -> None:
        hessian = x.T @ x
        self.input_scales = input_scales_for(hessian.diagonal())
        hessian.mul_(self.input_scales).mul_(self.input_scales.unsqueeze(1))
        hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean() + 1e-20)
        # The upper Cholesky factor of the inverse is the inverse of the lower one of the reversed matrix, reversed.
        factor = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
        identity = torch.eye(len(factor), device=x.device)
        self.feedback = torch.linalg.solve_triangular(factor, identity, upper=True)


def quantized_with_feedback(matrix: Tensor, inputs: InputStatistics, round_with: RoundGroups) -> QuantizedWeight:
    """Quantizes [outputs, inputs] to `int4_nl`, on the device of `inputs`. The result is on the host.

    Raises:
        CheckpointError: A value is not finite, or too large for a float16 scale.
    """
    feedback = inputs.feedback
    depth = len(feedback)
    columns = (matrix.to(feedback) / inputs.input_scales).T.contiguous()
    importance = in_groups(feedback.diagonal() ** -2, _SIZE)
    importance = importance / importance.mean()
    gains = torch.ones_like(importance[:1])
    codes = torch.empty_like(columns, dtype=torch.int8)
    scales = []
    for start in range(0, depth, _BLOCK):
        stop = min(start + _BLOCK, depth)
        for first in range(start, stop, _SIZE):
            group = slice(first, min(first + _SIZE, depth))
            values = in_groups(columns[group].T, _SIZE)
            _, scale = round_with(values, gains, importance[first // _SIZE].unsqueeze(0), "int4_nl")
            scales.append(scale)
            _round_group(columns[group], codes[group], scale[:, 0].float(), feedback[group, group])
            columns[group.stop : stop].addmm_(feedback[group, group.stop : stop].T, columns[group], alpha=-1)
        columns[stop:].addmm_(feedback[start:stop, stop:].T, columns[start:stop], alpha=-1)
    all_scales = torch.cat(scales, dim=1)
    check_scales(all_scales)
    groups = torch.arange(depth) // _SIZE
    weight = QuantizedWeight("int4_nl", codes.T.contiguous(), all_scales, groups, input_scales=inputs.input_scales)
    return weight.to("cpu")


def _round_group(columns: Tensor, codes: Tensor, scale: Tensor, feedback: Tensor) -> None:
    """Rounds one group's columns into `codes`, one after the other. Each is replaced by the error that it passes on."""
    divisor = scale.where(scale != 0, 1)
    for index, column in enumerate(columns):
        rounded = codes_near(column / divisor)
        codes[index] = rounded
        column.sub_(levels_of(rounded) * scale).div_(feedback[index, index])
        columns[index + 1 :].addr_(feedback[index, index + 1 :], column, alpha=-1)

"""The functions that a first start applies to every weight. A backend may have faster ones than these defaults."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from autodeploy.quantization.quantize import RoundGroups, round_groups
from autodeploy.quantization.quantized_weight import QuantizedWeight


@dataclass(frozen=True)
class WeightKernels:
    """The kernels of one device.

    Attributes:
        round_groups: Quantizes.
        dequantize: Gives exactly what `QuantizedWeight.dequantize` does.
        multiply: Gives `x @ matrix.T` to about the precision of float16, or None for a matrix that it does not take.
    """

    round_groups: RoundGroups = round_groups
    dequantize: Callable[[QuantizedWeight], Tensor] = QuantizedWeight.dequantize
    multiply: Callable[[Tensor, Tensor], Tensor | None] | None = None

"""The functions that a first start applies to every weight. A backend may have faster ones than these defaults."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from autodeploy.quantization.nibbles import pack_nibbles, unpack_nibbles
from autodeploy.quantization.quantize import RoundGroups, round_groups
from autodeploy.quantization.quantized_weight import QuantizedWeight


@dataclass(frozen=True)
class WeightKernels:
    """The kernels of one device.

    Attributes:
        round_groups: Quantizes.
        pack_nibbles: Puts two codes in a byte, and `unpack_nibbles` takes them out.
        multiply: Gives `x @ matrix.T` to about the precision of float16, or None for a matrix that it does not take.
        multiply_quantized: The same for a quantized matrix, in float32.
    """

    round_groups: RoundGroups = round_groups
    pack_nibbles: Callable[[Tensor], Tensor] = pack_nibbles
    unpack_nibbles: Callable[[Tensor], Tensor] = unpack_nibbles
    multiply: Callable[[Tensor, Tensor], Tensor | None] | None = None
    multiply_quantized: Callable[[Tensor, QuantizedWeight], Tensor | None] | None = None

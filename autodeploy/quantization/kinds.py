"""The kinds of quantized weights: what their codes and scales stand for. Artifacts depend on all of it."""

from dataclasses import dataclass
from typing import Literal

from autodeploy.quantization.levels import LEVELS

Kind = Literal["int4", "int4_nl", "int5", "int8", "fp8", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"]

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


@dataclass(frozen=True)
class Encoding:
    """How one kind holds a matrix.

    Attributes:
        bits: Of a code.
        levels: What each code stands for, from the lowest code up. None says that it stands for itself.
        sub_scale_type: PyTorch's name for the type of the 8-bit scale that each group has under its float scale.
        sub_group: The most inputs that the kernels take under one such scale.
        has_mins: Whether a number is subtracted from each group's values.
        scale_bits: The usual size of the scales in memory, for each weight.
    """

    bits: int
    levels: tuple[float, ...] | None = None
    sub_scale_type: str | None = None
    sub_group: int = 32
    has_mins: bool = False
    scale_bits: float = 0.5

    @property
    def takes_zeros(self) -> bool:
        return self.levels is None and self.sub_scale_type is None and self.bits in (4, 8)


ENCODINGS: dict[str, Encoding] = {
    "int4": Encoding(4),
    "int4_nl": Encoding(4, LEVELS),
    "int5": Encoding(5),
    "int8": Encoding(8),
    "fp8": Encoding(8),
    "q4_k": Encoding(4, tuple(range(16)), "int8", has_mins=True, scale_bits=0.625),
    "q5_k": Encoding(5, tuple(range(32)), "int8", has_mins=True, scale_bits=0.625),
    "q6_k": Encoding(6, None, "int8", sub_group=16, scale_bits=0.5625),
    "iq4_nl": Encoding(4, IQ4_LEVELS),
    "iq4_xs": Encoding(4, IQ4_LEVELS, "int8", scale_bits=0.3125),
    "mxfp4": Encoding(4, E2M1_LEVELS, "float8_e8m0fnu", scale_bits=0.25),
    "nvfp4": Encoding(4, E2M1_LEVELS, "float8_e4m3fn", sub_group=16),
}
BITS: dict[str, int] = {kind: encoding.bits for kind, encoding in ENCODINGS.items()}

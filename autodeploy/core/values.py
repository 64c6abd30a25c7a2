"""The type of the numbers that may come from a program that has started without PyTorch."""

from typing import TYPE_CHECKING, Any, Union

import numpy

if TYPE_CHECKING:
    from torch import Tensor

Values = Union["Tensor", numpy.ndarray[Any, Any]]

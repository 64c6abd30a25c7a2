"""Tells one input from a list of them."""

from collections.abc import Mapping
from numbers import Number
from typing import Any


def as_batch(inputs: Any) -> tuple[list[Any], bool]:
    """Returns the prompts, and whether the caller gave a list of them. A flat list of numbers is one prompt."""
    if hasattr(inputs, "tolist"):
        inputs = inputs.tolist()
    if isinstance(inputs, str | bytes | Mapping) or not hasattr(inputs, "__iter__"):
        return [inputs], False
    items = list(inputs)
    if items and all(isinstance(item, Number) for item in items):
        return [items], False
    return items, True

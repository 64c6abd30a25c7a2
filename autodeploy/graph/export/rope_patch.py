"""Keeps a model from changing its RoPE with the length of a sequence."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from torch import nn


@contextmanager
def with_fixed_rope(model: nn.Module) -> Iterator[list[int]]:
    """Holds LongRoPE and dynamic RoPE at the angles of short sequences. Yields the lengths up to which that is exact.

    Past such a length they turn every position by other angles, so all that was cached would be wrong.
    """
    lengths = []
    with ExitStack() as undo:
        for module in cast(Iterator[Any], model.modules()):
            if (kind := getattr(module, "rope_type", None)) in ("longrope", "dynamic") and hasattr(module, "inv_freq"):
                stated = module.config.rope_parameters.get("original_max_position_embeddings")
                lengths.append(stated if kind == "longrope" else module.original_max_seq_len)
                undo.callback(setattr, module, "rope_type", kind)
                module.rope_type = "default"
        yield lengths

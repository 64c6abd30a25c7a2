"""Keeps a model from changing its RoPE with the length of a sequence."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from torch import nn


@contextmanager
def with_fixed_rope(model: nn.Module) -> Iterator[list[int]]:
    """Holds LongRoPE and dynamic RoPE at the angles of short sequences.

    Past some length they rotate every position by other angles, so all that was cached would be wrong.

    Yields:
        For each such RoPE module, the length up to which the fixed angles are exact.
    """
    lengths = []
    with ExitStack() as undo:
        for module in cast(Iterator[Any], model.modules()):
            rope_type = getattr(module, "rope_type", None)
            if rope_type not in ("longrope", "dynamic") or not hasattr(module, "inv_freq"):
                continue
            if rope_type == "longrope":
                lengths.append(module.config.rope_parameters.get("original_max_position_embeddings"))
            else:
                lengths.append(module.original_max_seq_len)
            undo.callback(setattr, module, "rope_type", rope_type)
            module.rope_type = "default"
        yield lengths

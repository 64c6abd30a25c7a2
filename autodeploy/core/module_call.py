"""One call of an unmodified module, in transformers mode."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


@dataclass
class ModuleCall:
    """The arguments of one forward call of the model's own module: some tokens of one sequence.

    `ExportInfo.run_piece` is given one of these.
    """

    input_ids: Tensor  # [1, tokens]
    num_logits: int  # Logits are needed for at least so many of the last tokens.
    use_cache: bool = False
    cache: Any = None  # What the module returned for the tokens before `start`.
    start: int = 0  # The position of the first of `input_ids`.
    # Whether the module must be given positions, a mask and a first, empty cache. The name is a released one, and has
    # nothing to do with guided decoding.
    is_guided: bool = False
    inputs: dict[str, Tensor] = field(default_factory=dict)  # Such as pixels. They come only with position 0.


# Calls the module. Returns the logits as [1, tokens, vocabulary], and the new cache.
RunModuleCall = Callable[[nn.Module, ModuleCall], tuple[Tensor, Any]]

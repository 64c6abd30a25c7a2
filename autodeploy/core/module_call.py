"""One call of an unmodified module, in transformers mode."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


@dataclass
class ModuleCall:
    """Tokens of one sequence."""

    input_ids: Tensor  # [1, tokens]
    num_logits: int  # Logits are needed for at least so many of the last tokens.
    use_cache: bool = False
    cache: Any = None  # What the module returned for the tokens before `start`.
    start: int = 0
    needs_explicit_inputs: bool = False  # Some modules must be given positions, a mask and a first, empty cache.
    inputs: dict[str, Tensor] = field(default_factory=dict)  # Such as pixels. They come only with position 0.

    @property
    def is_guided(self) -> bool:
        """The name of `needs_explicit_inputs` in release 0.1.0."""
        return self.needs_explicit_inputs


RunModuleCall = Callable[
    [nn.Module, ModuleCall], tuple[Tensor, Any]
]  # Logits as [1, tokens, vocabulary], and the new cache.

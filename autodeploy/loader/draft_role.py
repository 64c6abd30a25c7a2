"""What loading a model must do beyond the usual, if it is a draft head or the target of one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from autodeploy.backends.program import Limits
from autodeploy.plan import Plan
from autodeploy.store.exported_model import ExportedGraph

# Upper estimates for a step of a head, in float32 values.
_VALUES_PER_WIDEST_COLUMN = 2
_VALUES_PER_LOGIT = 4  # The sampler makes copies.


@dataclass(frozen=True)
class DraftRole:
    """The defaults are those of any other model."""

    layer_ids: tuple[int, ...] = ()  # The hidden states that its program must give.

    # For a target, which leaves memory for the head that is loaded after it.
    head_plan: Plan | None = None
    shared_names: frozenset[str] = frozenset()  # The weights in that plan which need no memory of their own.

    # For a head.
    known_graph: ExportedGraph | None = None  # It was exported before the target was loaded.
    shared_weights: Mapping[str, Any] = field(default_factory=dict)  # The target's `Program.shared_weights`.

    def head_weight_bytes(self, dtype: torch.dtype) -> int:
        """Returns the memory that the head's weights will take, with floats in `dtype`."""
        return self.head_plan.weight_bytes(dtype, without=self.shared_names) if self.head_plan else 0

    def head_step_bytes(self, limits: Limits) -> int:
        """Estimates the memory that the head's largest step will take."""
        if not self.head_plan:
            return 0
        nodes = set(self.head_plan.runtime_nodes()) - self.head_plan.on_logit_rows()
        activations = _VALUES_PER_WIDEST_COLUMN * limits.max_tokens * max(node.width for node in nodes)
        logits = _VALUES_PER_LOGIT * limits.max_logit_rows * self.head_plan.output.width
        return 4 * (activations + logits)

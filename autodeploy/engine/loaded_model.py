"""What the loader hands to the engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from autodeploy.backends.program import Program
from autodeploy.config.engine_config import EngineConfig
from autodeploy.core.long_context_rope import LongContextRope
from autodeploy.core.report import Note, Report
from autodeploy.core.step_costs import StepCosts
from autodeploy.engine.multimodal.encoder import VisionEncoder
from autodeploy.engine.multimodal.support import MultimodalSupport
from autodeploy.engine.scheduler import Budget
from autodeploy.engine.state_cache import MIN_EXTRA_STATES

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.factories.weight_source import WeightSource
    from autodeploy.ops.pooling import Pooling


@dataclass(frozen=True)
class DraftHead:
    """How a `draft_model` that reads the target's hidden states is joined to the target."""

    input_width: int  # The target's states go in the first of these columns, and the head's own in the last.
    token_ids: Tensor  # On the host: the target's token for each of the head's logits that may be proposed.


@dataclass(kw_only=True)
class LoadedModel:
    """A verified model that is ready to run, in graph mode or in transformers mode."""

    config: EngineConfig
    program: Program
    source: WeightSource | None  # None after a start from a snapshot.
    report: Report  # For the user. No decision is made from it.
    notes: tuple[Note, ...]  # About the sizes that had to be lowered.

    budget: Budget  # The size of a step.
    num_blocks: int  # The size of the KV cache.
    wanted_seq_len: int = 0  # In graph mode: what `max_seq_len` would be with enough memory.

    vocab_size: int  # The number of ids that a prompt may hold.
    num_logits: int  # The width of the program's output, which may include padding.
    hidden_size: int | None  # The width of the states that embeddings are pooled from. None if there are none.
    position_axes: int
    long_context_rope: LongContextRope | None = None
    is_two_way: bool  # Attention is bidirectional, so a step must hold a sequence whole.
    is_recurrent: bool  # Each sequence has a state, which takes in its tokens one after another.
    window: int | None = None  # Blocks further back than this many tokens are never read again.

    multimodal: MultimodalSupport
    vision_encoder: VisionEncoder | None = None  # None in transformers mode, where the module encodes images itself.

    # With speculative decoding.
    draft_costs: StepCosts | None = None
    draft_model: LoadedModel | None = None
    draft_head: DraftHead | None = None

    @property
    def num_pages(self) -> int:
        """The number of ids that a block table may hold."""
        groups = self.config.layer_groups
        return self.num_blocks * (groups.count if groups else 1)

    @property
    def can_roll_back(self) -> bool:
        """Whether there is room to keep a recurrent state from before a draft, or no such state."""
        return not self.is_recurrent or self.config.num_state_slots >= self.budget.sequences + MIN_EXTRA_STATES

    @property
    def pooling(self) -> Pooling | None:
        """The pooling of a model that only embeds. Its program gives hidden states in place of logits."""
        return self.source.factory.pooling if self.source else None

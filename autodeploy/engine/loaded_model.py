"""What either mode hands to the engine."""

from dataclasses import dataclass

from autodeploy.backends.program import Program
from autodeploy.config.engine_config import EngineConfig
from autodeploy.core.report import Note, Report
from autodeploy.core.step_costs import StepCosts
from autodeploy.engine.multimodal.encoder import VisionEncoder
from autodeploy.engine.multimodal.support import TEXT_ONLY, MultimodalSupport
from autodeploy.engine.scheduler import Budget
from autodeploy.factories.weight_source import WeightSource
from autodeploy.ops.pooling import Pooling


@dataclass
class LoadedModel:
    config: EngineConfig
    program: Program
    report: Report
    budget: Budget
    num_blocks: int
    vocab_size: int  # Ids that a prompt may hold.
    num_logits: int
    position_axes: int
    window: int | None = None  # Blocks further back than this many tokens are never read again.
    multimodal: MultimodalSupport = TEXT_ONLY
    vision_encoder: VisionEncoder | None = None
    source: WeightSource | None = None
    hidden_size: int | None = None  # Of what embeddings are pooled from. None where that cannot be had.
    is_two_way: bool = False  # A step must hold a sequence whole.
    is_recurrent: bool = False
    notes: tuple[Note, ...] = ()
    draft_costs: StepCosts | None = None  # With speculation.
    draft_model: "LoadedModel | None" = None

    @property
    def pooling(self) -> Pooling | None:
        """That of a model which only embeds. Its program gives hidden states in place of logits."""
        return self.source.factory.pooling if self.source else None

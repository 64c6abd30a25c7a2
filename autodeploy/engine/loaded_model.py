"""What either mode hands to the engine."""

from dataclasses import dataclass

import torch

from autodeploy.backends.program import Program
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.core.step_costs import StepCosts
from autodeploy.engine.multimodal.encoder import VisionEncoder
from autodeploy.engine.multimodal.support import TEXT_ONLY, MultimodalSupport
from autodeploy.engine.scheduler import Budget
from autodeploy.factories.weight_source import WeightSource
from autodeploy.ops.pooling import Pooling


@dataclass
class LoadedModel:
    args: LlmArgs  # With every size filled in.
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
    draft_costs: StepCosts | None = None  # With speculation.
    draft_model: "LoadedModel | None" = None

    @property
    def pooling(self) -> Pooling | None:
        """That of a model which only embeds. Its program gives hidden states in place of logits."""
        return self.source.factory.pooling if self.source else None


def settled(args: LlmArgs, report: Report, seq_len: int, budget: Budget, bars_reuse: str | None) -> LlmArgs:
    """Writes the final sizes into the options and the report. `bars_reuse` says why no prefix can be reused."""
    if not args.kv_cache_config.enable_block_reuse:
        bars_reuse = bars_reuse or "kv_cache_config.enable_block_reuse is off"
    report.prefix_reuse = not bars_reuse
    report.no_prefix_reuse_reason = bars_reuse
    report.max_seq_len = seq_len
    report.max_batch_size = budget.sequences
    report.threads = args.num_threads or 1
    sizes = {"max_seq_len": seq_len, "max_num_tokens": budget.tokens, "max_batch_size": budget.sequences}
    cache = args.kv_cache_config.model_copy(update={"enable_block_reuse": not bars_reuse})
    return args.model_copy(update=sizes | {"kv_cache_config": cache})


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

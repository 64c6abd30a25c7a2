"""The options as the engine reads them: resolved once at start-up, with every size filled in.

`LlmArgs` is what the user asked for, where None means "choose for me". `EngineConfig` is what was chosen.
"""

from dataclasses import dataclass

from autodeploy.config.kv_events import KvEventsConfig
from autodeploy.config.llm_args import KvCacheConfig, LlmArgs
from autodeploy.config.speculative import SpeculativeConfig
from autodeploy.core.layer_groups import LayerGroups


@dataclass(frozen=True)
class CacheConfig:
    """`kv_cache_config`, with the defaults of the model and of the platform filled in."""

    block_size: int  # Tokens in one block.
    memory_fraction: float  # The share of the free memory that the cache may take.
    max_tokens: int | None  # The user's cap on the cache, if any. `LoadedModel.num_blocks` is its real size.
    dtype: str  # "auto" leaves the type to the platform.
    enable_block_reuse: bool
    enable_partial_reuse: bool  # Only a hint.
    max_bytes: int | None = None  # The user's cap in bytes, if any.


@dataclass(frozen=True)
class EngineConfig:
    """The final options of a loaded model.

    A field means the same as the option of that name in docs/reference/options.md.
    """

    model: str
    backend: str  # The platform's name: "cpu" or "cuda".
    device: str
    num_threads: int

    max_seq_len: int
    max_input_len: int
    max_batch_size: int
    max_num_tokens: int
    max_loras: int  # 0 without LoRA.
    cache: CacheConfig

    enable_chunked_prefill: bool
    scheduling_policy: str
    spare_blocks_ratio: float
    disable_overlap_scheduler: bool
    speculative_config: SpeculativeConfig | None
    guided_decoding_backend: str | None

    stream_interval: int
    enable_iter_perf_stats: bool
    return_perf_metrics: bool
    kv_events_config: KvEventsConfig | None = None

    # For recurrent states in graph mode. Those beyond `max_batch_size` serve prefix caching and drafts.
    num_state_slots: int = 0
    layer_groups: LayerGroups | None = None  # Where windowed layers free their pages, while full ones keep theirs.

    def fill_in(self, args: LlmArgs) -> LlmArgs:
        """Returns a copy of the user's options that shows what was chosen for them. It becomes `LLM.args`."""
        cache = KvCacheConfig.model_construct(
            tokens_per_block=self.cache.block_size,
            free_gpu_memory_fraction=self.cache.memory_fraction,
            max_tokens=self.cache.max_tokens,
            max_gpu_total_bytes=self.cache.max_bytes or 0,
            dtype=self.cache.dtype,  # type: ignore[arg-type]
            enable_block_reuse=self.cache.enable_block_reuse,
            enable_partial_reuse=self.cache.enable_partial_reuse,
        )
        chosen: dict[str, object] = {
            "device": self.device,
            "num_threads": self.num_threads,
            "max_seq_len": self.max_seq_len,
            "max_batch_size": self.max_batch_size,
            "max_num_tokens": self.max_num_tokens,
            "kv_cache_config": cache,
            "disable_overlap_scheduler": self.disable_overlap_scheduler,
        }
        if resolve_mode(args) != args.mode:
            chosen["mode"] = resolve_mode(args)
        return args.model_copy(update=chosen)


def resolve_mode(args: LlmArgs) -> str:
    """Returns "auto", "graph" or "transformers". Speculative decoding needs a graph, so it never falls back."""
    if args.speculative_config:
        return "graph"
    return args.mode


def max_loras(args: LlmArgs) -> int:
    """Returns how many LoRA adapters one step can use, which is 0 without LoRA."""
    return args.lora_config.max_loras if args.lora_config else 0

"""An engine's load and its running totals."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True, kw_only=True)
class Counters:
    """What `LLM.get_counters` returns. With data parallelism, all but `block_size` are sums over the replicas."""

    num_running: int  # Sequences in the batch.
    num_waiting: int
    num_blocks: int  # Of the KV cache.
    num_used_blocks: int  # One that only the prefix cache holds is free.
    block_size: int
    # Since the start.
    num_preemptions: int
    num_draft_tokens: int
    num_accepted_draft_tokens: int

    def __add__(self, other: Self) -> Self:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "block_size"}
        return replace(self, **sums)

"""The record of one step, under the names that TensorRT-LLM's clients read."""

from datetime import datetime
from typing import Any, NamedTuple

import psutil
import torch


def memory_usage() -> dict[str, int]:
    """The bytes that this process holds now. Asking at each step would slow it down."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return {
        "cpuMemUsage": psutil.Process().memory_info().rss,
        "gpuMemUsage": sum(map(torch.cuda.memory_reserved, gpus)),
    }


class DraftStats(NamedTuple):
    sequences: int  # That had a draft.
    drafted: int
    accepted: int
    seconds: float  # Of making the drafts.

    def as_dict(self, step_seconds: float) -> dict[str, Any]:
        return {
            "numDraftTokens": self.drafted,
            "numAcceptedTokens": self.accepted,
            "numRequestsWithDraftTokens": self.sequences,
            "acceptanceRate": self.accepted / max(1, self.drafted),
            "acceptanceLength": (self.accepted + self.sequences) / max(1, self.sequences),
            "iterLatencyMS": self.seconds * 1000,
            "draftOverhead": self.seconds / step_seconds if step_seconds else 0.0,
        }


class StepStats(NamedTuple):
    """A tuple, since every step makes one and few are ever read."""

    step: int
    time: float
    seconds: float
    running: int
    waiting: int
    completed: int
    max_running: int
    scheduled: int
    prefilling: int
    prefill_tokens: int
    preempted: int
    block_table: int
    free_blocks: int
    block_size: int
    reused_blocks: int
    missed_blocks: int
    drafts: DraftStats | None = None

    def as_dict(self) -> dict[str, Any]:
        return {
            "iter": self.step,
            "timestamp": datetime.fromtimestamp(self.time).strftime("%m-%d-%Y %H:%M:%S.%f"),
            "iterLatencyMS": self.seconds * 1000,
            "numActiveRequests": self.running,
            "numQueuedRequests": self.waiting,
            "numCompletedRequests": self.completed,
            "maxNumActiveRequests": self.max_running,
            "inflightBatchingStats": {
                "numScheduledRequests": self.scheduled,
                "numContextRequests": self.prefilling,
                "numGenRequests": self.scheduled - self.prefilling,
                "numPausedRequests": self.preempted,
                "numCtxTokens": self.prefill_tokens,
            },
            "kvCacheStats": {
                "maxNumBlocks": self.block_table,
                "freeNumBlocks": self.free_blocks,
                "usedNumBlocks": self.block_table - self.free_blocks,
                "tokensPerBlock": self.block_size,
                "reusedBlocks": self.reused_blocks,
                "missedBlocks": self.missed_blocks,
                "cacheHitRate": self.reused_blocks / max(1, self.reused_blocks + self.missed_blocks),
            },
            **({"specDecodingStats": self.drafts.as_dict(self.seconds)} if self.drafts else {}),
        }

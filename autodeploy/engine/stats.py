"""The statistics of each step, under the names that TensorRT-LLM's clients read."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import psutil

from autodeploy.config.engine_config import EngineConfig
from autodeploy.core.counters import Counters
from autodeploy.engine.model_runner import ModelRunner
from autodeploy.engine.output_processor import OutputProcessor
from autodeploy.engine.scheduler import Scheduler
from autodeploy.engine.sequence import Chunk
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.utils.lazy_torch import is_torch_imported, torch

_MAX_RECORDS = 1000


def memory_usage() -> dict[str, int]:
    """Returns the bytes that this process holds now. Asking at each step would slow the step down."""
    gpu_bytes = 0
    if is_torch_imported() and torch.cuda.is_initialized():
        gpu_bytes = sum(torch.cuda.memory_reserved(gpu) for gpu in range(torch.cuda.device_count()))
    return {"cpuMemUsage": psutil.Process().memory_info().rss, "gpuMemUsage": gpu_bytes}


@dataclass(slots=True, kw_only=True)
class DraftStats:
    """What speculative decoding did in one step."""

    num_sequences: int  # Those that had a draft.
    num_draft_tokens: int
    num_accepted_tokens: int
    seconds: float  # Spent on proposing.

    def as_dict(self, step_seconds: float) -> dict[str, Any]:
        return {
            "numDraftTokens": self.num_draft_tokens,
            "numAcceptedTokens": self.num_accepted_tokens,
            "numRequestsWithDraftTokens": self.num_sequences,
            "acceptanceRate": self.num_accepted_tokens / max(1, self.num_draft_tokens),
            "acceptanceLength": (self.num_accepted_tokens + self.num_sequences) / max(1, self.num_sequences),
            "iterLatencyMS": self.seconds * 1000,
            "draftOverhead": self.seconds / step_seconds if step_seconds else 0.0,
        }


@dataclass(slots=True, kw_only=True)
class StepStats:
    """The record of one step. It becomes a dict only when it is read, since every step makes one and few are read."""

    step: int
    timestamp: float
    seconds: float
    num_running: int
    num_waiting: int
    num_completed: int
    max_running: int
    num_scheduled: int
    num_prefilling: int
    num_prefill_tokens: int
    num_preempted: int
    num_blocks: int
    num_free_blocks: int
    block_size: int
    num_reused_blocks: int  # Since the start, like the next.
    num_missed_blocks: int
    drafts: DraftStats | None

    def as_dict(self) -> dict[str, Any]:
        record = {
            "iter": self.step,
            "timestamp": datetime.fromtimestamp(self.timestamp).strftime("%m-%d-%Y %H:%M:%S.%f"),
            "iterLatencyMS": self.seconds * 1000,
            "numActiveRequests": self.num_running,
            "numQueuedRequests": self.num_waiting,
            "numCompletedRequests": self.num_completed,
            "maxNumActiveRequests": self.max_running,
            "inflightBatchingStats": {
                "numScheduledRequests": self.num_scheduled,
                "numContextRequests": self.num_prefilling,
                "numGenRequests": self.num_scheduled - self.num_prefilling,
                "numPausedRequests": self.num_preempted,
                "numCtxTokens": self.num_prefill_tokens,
            },
            "kvCacheStats": {
                "maxNumBlocks": self.num_blocks,
                "freeNumBlocks": self.num_free_blocks,
                "usedNumBlocks": self.num_blocks - self.num_free_blocks,
                "tokensPerBlock": self.block_size,
                "reusedBlocks": self.num_reused_blocks,
                "missedBlocks": self.num_missed_blocks,
                "cacheHitRate": self.num_reused_blocks / max(1, self.num_reused_blocks + self.num_missed_blocks),
            },
        }
        if self.drafts:
            record["specDecodingStats"] = self.drafts.as_dict(self.seconds)
        return record


class StatsRecorder:
    """Reads the counters of the engine's parts after each step, and keeps the latest records in `records`."""

    def __init__(
        self,
        config: EngineConfig,
        scheduler: Scheduler[SequenceState],
        runner: ModelRunner,
        output_processor: OutputProcessor,
    ) -> None:
        self.records: deque[StepStats] = deque(maxlen=_MAX_RECORDS)
        self._is_enabled = config.enable_iter_perf_stats
        self._scheduler = scheduler
        self._draft_planner = runner.draft_planner
        self._output_processor = output_processor
        self._num_steps = 0
        self._num_draft_tokens = 0
        self._start_time = 0.0
        # The running totals as they stood at the last record.
        self._num_preempted = 0
        self._num_completed = 0
        self._num_accepted = 0

    def counters(self) -> Counters:
        """Reads the counters as they stand, even in the middle of a step. Any thread may call it."""
        scheduler = self._scheduler
        return Counters(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_blocks=scheduler.pool.num_blocks,
            num_used_blocks=scheduler.pool.num_blocks - scheduler.pool.num_free,
            block_size=scheduler.block_size,
            num_preemptions=scheduler.num_preempted,
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_draft_tokens=self._output_processor.num_accepted_draft_tokens,
        )

    def start_step(self) -> None:
        self._start_time = time.monotonic()

    def record_step(self, chunks: list[Chunk[SequenceState]]) -> None:
        """Appends the record of the step that has run these chunks, unless statistics are turned off."""
        drafts = self._draft_stats(chunks)
        if drafts:
            self._num_draft_tokens += drafts.num_draft_tokens
        if not self._is_enabled:
            return
        scheduler = self._scheduler
        prefill_lengths = _prefill_lengths(chunks)
        self._num_steps += 1
        record = StepStats(
            step=self._num_steps,
            timestamp=time.time(),
            seconds=time.monotonic() - self._start_time,
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_completed=self._output_processor.num_completed_requests - self._num_completed,
            max_running=scheduler.budget.sequences,
            num_scheduled=len(chunks),
            num_prefilling=len(prefill_lengths),
            num_prefill_tokens=sum(prefill_lengths),
            num_preempted=scheduler.num_preempted - self._num_preempted,
            num_blocks=scheduler.pool.num_blocks,
            num_free_blocks=scheduler.pool.num_free,
            block_size=scheduler.block_size,
            num_reused_blocks=scheduler.num_reused_blocks,
            num_missed_blocks=scheduler.num_missed_blocks,
            drafts=drafts,
        )
        self.records.append(record)
        self._num_preempted = scheduler.num_preempted
        self._num_completed = self._output_processor.num_completed_requests
        self._num_accepted = self._output_processor.num_accepted_draft_tokens

    def _draft_stats(self, chunks: list[Chunk[SequenceState]]) -> DraftStats | None:
        if self._draft_planner is None:
            return None
        draft_lengths = [chunk.num_sampled - 1 for chunk in chunks if chunk.num_sampled > 1]
        return DraftStats(
            num_sequences=len(draft_lengths),
            num_draft_tokens=sum(draft_lengths),
            num_accepted_tokens=self._output_processor.num_accepted_draft_tokens - self._num_accepted,
            seconds=self._draft_planner.last_seconds,
        )


def _prefill_lengths(chunks: list[Chunk[SequenceState]]) -> list[int]:
    """Returns the lengths of the chunks that compute a prompt, or compute an answer again after a preemption."""
    lengths = []
    for chunk in chunks:
        length = chunk.stop - chunk.start
        if chunk.start < chunk.sequence.num_prompt_tokens or (length > 1 and length > chunk.num_sampled):
            lengths.append(length)
    return lengths

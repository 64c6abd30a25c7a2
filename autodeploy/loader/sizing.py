"""Chooses the sizes that the user left open, and rejects those that cannot work.

Nothing here logs. A function that lowers a size returns a note about it, and the caller decides whether to log that.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from autodeploy.config.engine_config import CacheConfig
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Note, size_text
from autodeploy.engine.scheduler import Budget
from autodeploy.engine.state_cache import MIN_EXTRA_STATES
from autodeploy.errors import CacheTooSmallError, NotEnoughMemoryError, OptionError

if TYPE_CHECKING:
    from autodeploy.platforms import Platform

DEFAULT_SEQ_LEN = 8192  # For a model that states no limit.
# A row of logits is as large as the vocabulary, so a prompt that wants them all is scored this many rows at a time.
_PROMPT_LOGIT_ROWS = 128
_EXTRA_STATES_SHARE = 0.25  # Of the cache's memory that the states of a full batch leave.
_EXTRA_STATES_PER_SEQUENCE = 4  # A turn of a chat leaves two states, so these last for two batches.
_ENOUGH_EXTRA_STATES = 32  # However small the batch.


def check_weights_fit(args: LlmArgs, needed: int, available: int, could_be_narrower: bool) -> None:
    """Raises `NotEnoughMemoryError` if a rank's weights need more bytes than are available."""
    if needed <= available:
        return
    narrower = 'dtype="bfloat16", which rounds them to half the size, ' if could_be_narrower else ""
    num_ranks = args.tensor_parallel_size * args.data_parallel_size
    where = " on each rank" if num_ranks > 1 else ""
    raise NotEnoughMemoryError(
        f"The weights of {args.model!r} need {size_text(needed)}{where}, and {size_text(available)} of memory is"
        f" available. Use {narrower}a smaller model, a world_size over more devices or hosts, or more memory."
    )


def wanted_seq_len(args: LlmArgs, model_limit: int | None) -> int:
    """Returns `max_seq_len` as asked for, or else the model's limit. The KV cache may lower it later."""
    if args.max_seq_len and model_limit and args.max_seq_len > model_limit:
        raise OptionError(
            f"max_seq_len={args.max_seq_len} exceeds the {model_limit} positions that this model can run."
            " Lower it, or leave it unset."
        )
    return args.max_seq_len or model_limit or DEFAULT_SEQ_LEN


def fit_batch_size(
    args: LlmArgs, platform: Platform, state_bytes: int, spare_states: int, free_bytes: int
) -> tuple[int, list[Note]]:
    """Returns a `max_batch_size` whose recurrent states fit in memory, with a note if it is below the default.

    Each running sequence holds one state. By default the states leave half of the cache's memory to the KV cache.

    Args:
        args: The user's options. A `max_batch_size` given there is never lowered.
        platform: The source of the default batch size, and of the cache's share of memory.
        state_bytes: The size of one sequence's state, or 0 if the model is not recurrent.
        spare_states: How many more states the program keeps for padding.
        free_bytes: The memory that the weights leave.
    """
    batch_size = platform.max_batch_size
    if not state_bytes:
        return batch_size, []
    wanted = min(batch_size, args.max_num_tokens or batch_size)
    usable_bytes = max(0, int(free_bytes * platform.cache.memory_fraction))
    affordable = usable_bytes // state_bytes - spare_states
    required = wanted if args.max_batch_size else 1
    if affordable < required:
        raise NotEnoughMemoryError(
            f"max_batch_size={required} needs a recurrent state of {size_text(state_bytes)} for each"
            f" sequence, and {size_text(usable_bytes)} holds {max(affordable, 0)}. Lower max_batch_size, raise"
            " kv_cache_config.free_gpu_memory_fraction, or use a smaller model."
        )
    lowered = max(1, affordable // 2)
    if args.max_batch_size or lowered >= wanted:
        return batch_size, []
    return lowered, [Note(logging.INFO, f"max_batch_size is lowered to {lowered}, for the recurrent states to fit.")]


def count_extra_states(args: LlmArgs, cache: CacheConfig, batch_size: int, state_bytes: int, free_bytes: int) -> int:
    """Returns how many recurrent states are kept for cached prefixes and for drafts. It is 0 if too few would fit.

    Args:
        args: The user's options.
        cache: The options of the KV cache, whose share of memory they come from.
        batch_size: The most running sequences.
        state_bytes: The size of one state, or 0 if the model is not recurrent.
        free_bytes: The memory that the weights and the running sequences' states leave.
    """
    if not state_bytes:
        return 0
    if cache.enable_block_reuse:
        wanted = max(_EXTRA_STATES_PER_SEQUENCE * batch_size, _ENOUGH_EXTRA_STATES)
    elif args.speculative_config or args.auto_speculation:
        wanted = batch_size + MIN_EXTRA_STATES
    else:
        return 0
    affordable = int(free_bytes * cache.memory_fraction * _EXTRA_STATES_SHARE) // state_bytes
    return min(wanted, affordable) if affordable >= MIN_EXTRA_STATES else 0


def step_budget(args: LlmArgs, platform: Platform, batch_size: int, seq_len: int) -> Budget:
    """Returns the most tokens, sequences and rows of logits that the scheduler may put in one step."""
    if args.max_num_tokens:
        tokens = args.max_num_tokens
    elif args.enable_chunked_prefill:
        tokens = max(platform.default_num_tokens, batch_size)
    else:
        tokens = max(platform.default_num_tokens, seq_len)
    sequences = min(batch_size, tokens)
    return Budget(tokens, sequences, min(tokens, sequences + _PROMPT_LOGIT_ROWS))


def count_kv_blocks(cache: CacheConfig, batch_size: int, seq_len: int, bytes_per_token: int, free_bytes: int) -> int:
    """Returns as many blocks as the cache's share of memory holds, but no more than a full batch can use."""
    block_bytes = max(1, bytes_per_token * cache.block_size)
    affordable = int(free_bytes * cache.memory_fraction) // block_bytes
    if affordable < 1:
        raise NotEnoughMemoryError(
            f"Only {size_text(max(0, free_bytes))} is left for the KV cache. Lower max_num_tokens or max_batch_size,"
            " raise kv_cache_config.free_gpu_memory_fraction, or use a smaller model."
        )
    if cache.max_bytes:
        if cache.max_bytes < block_bytes:
            raise OptionError(
                f"kv_cache_config.max_gpu_total_bytes={cache.max_bytes} is less than one block of {block_bytes} bytes."
            )
        affordable = min(affordable, cache.max_bytes // block_bytes)
    if cache.max_tokens:
        return min(affordable, _blocks_for(cache.max_tokens, cache.block_size))
    return min(affordable, batch_size * _blocks_for(seq_len, cache.block_size))


def fit_seq_len(args: LlmArgs, seq_len: int, cache_tokens: int) -> tuple[int, list[Note]]:
    """Returns a `max_seq_len` that the KV cache can hold, with a note if it is below `seq_len`.

    A sequence of full length must fit the cache alone, or it could wait for ever.
    """
    if seq_len <= cache_tokens:
        return seq_len, []
    advice = "Raise kv_cache_config.max_tokens or kv_cache_config.free_gpu_memory_fraction"
    if args.kv_cache_config.max_gpu_total_bytes:
        advice += ", and kv_cache_config.max_gpu_total_bytes"
    if args.max_seq_len:
        is_capped = args.kv_cache_config.max_tokens or args.kv_cache_config.max_gpu_total_bytes
        error_type = OptionError if is_capped else CacheTooSmallError
        raise error_type(
            f"max_seq_len={seq_len} exceeds the KV cache's {cache_tokens} tokens. {advice}, or lower max_seq_len."
        )
    text = f"max_seq_len is lowered from {seq_len} to the KV cache's {cache_tokens} tokens. {advice} for more."
    return cache_tokens, [Note(logging.WARNING, text)]


def _blocks_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)

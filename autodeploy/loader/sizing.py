"""Chooses the sizes that the user left open, and refuses those that cannot work."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import size_text
from autodeploy.engine.scheduler import Budget
from autodeploy.errors import NotEnoughMemoryError, OptionError

logger = logging.getLogger(__name__)

DEFAULT_SEQ_LEN = 8192  # For a model that states no limit.


def check_weights_fit(args: LlmArgs, needed: int, available: int, could_be_narrower: bool) -> None:
    if needed > available:
        narrower = 'dtype="bfloat16", which halves them, ' if could_be_narrower else ""
        each = " on each rank" * (args.tensor_parallel_size * args.data_parallel_size > 1)
        raise NotEnoughMemoryError(
            f"The weights of {args.model!r} need {size_text(needed)}{each}, and {size_text(available)} of memory is"
            f" available. Use {narrower}a smaller model, a world_size over more devices or hosts, or more memory."
        )


def wanted_seq_len(args: LlmArgs, model_limit: int | None) -> int:
    if args.max_seq_len and model_limit and args.max_seq_len > model_limit:
        raise OptionError(
            f"max_seq_len={args.max_seq_len} exceeds the {model_limit} positions that this model can run. Lower it, or"
            " raise max_position_embeddings in model_kwargs if its RoPE scaling reaches further."
        )
    return args.max_seq_len or model_limit or DEFAULT_SEQ_LEN


def fit_batch_size(args: LlmArgs, is_stated: bool, state_bytes: int, spare: int, free_bytes: int) -> LlmArgs:
    """Each running sequence holds a recurrent state. By default they leave half of the share to the KV cache."""
    assert args.max_batch_size
    assert args.kv_cache_config.free_gpu_memory_fraction
    if not state_bytes:
        return args
    wanted = min(args.max_batch_size, args.max_num_tokens or args.max_batch_size)
    share = max(0, int(free_bytes * args.kv_cache_config.free_gpu_memory_fraction))
    most = share // state_bytes - spare
    if most < (wanted if is_stated else 1):
        raise NotEnoughMemoryError(
            f"max_batch_size={wanted if is_stated else 1} needs a recurrent state of {size_text(state_bytes)} for each"
            f" sequence, and {size_text(share)} holds {max(most, 0)}. Lower max_batch_size, raise"
            " kv_cache_config.free_gpu_memory_fraction, or use a smaller model."
        )
    if is_stated or (count := max(1, most // 2)) >= wanted:
        return args
    logger.info("max_batch_size is lowered to %d, for the recurrent states to fit.", count)
    return args.model_copy(update={"max_batch_size": count})


def step_budget(args: LlmArgs, seq_len: int, default_tokens: int) -> Budget:
    assert args.max_batch_size
    tokens = args.max_num_tokens or max(default_tokens, args.max_batch_size if args.enable_chunked_prefill else seq_len)
    sequences = min(args.max_batch_size, tokens)
    # A row of logits is as large as the vocabulary, so a prompt that wants them all is scored a piece at a time.
    return Budget(tokens, sequences, min(tokens, sequences + 128))


def count_kv_blocks(args: LlmArgs, seq_len: int, bytes_per_token: int, free_bytes: int) -> int:
    """As many as the share of free memory holds, but no more than a full batch of full sequences can use."""
    config = args.kv_cache_config
    size = args.kv_cache_config.tokens_per_block
    assert args.max_batch_size
    assert config.free_gpu_memory_fraction
    affordable = int(free_bytes * config.free_gpu_memory_fraction) // max(1, bytes_per_token * size)
    if affordable < 1:
        raise NotEnoughMemoryError(
            f"Only {size_text(max(0, free_bytes))} is left for the KV cache. Lower max_num_tokens or max_batch_size,"
            " raise kv_cache_config.free_gpu_memory_fraction, or use a smaller model."
        )
    wanted = -(-config.max_tokens // size) if config.max_tokens else args.max_batch_size * -(-seq_len // size)
    return min(affordable, wanted)


def fit_seq_len(args: LlmArgs, seq_len: int, capacity: int) -> int:
    """A sequence of full length must fit the cache alone, or it could wait for ever."""
    if seq_len <= capacity:
        return seq_len
    advice = "Raise kv_cache_config.max_tokens or kv_cache_config.free_gpu_memory_fraction"
    if args.max_seq_len:
        raise OptionError(
            f"max_seq_len={seq_len} exceeds the KV cache's {capacity} tokens. {advice}, or lower max_seq_len."
        )
    logger.warning(
        "max_seq_len is lowered from %d to the KV cache's %d tokens. %s for more.", seq_len, capacity, advice
    )
    return capacity


@contextmanager
def unannounced() -> Iterator[None]:
    """For a model whose sizes no option sets: this thread logs none that it lowers."""
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)

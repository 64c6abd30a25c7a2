"""Chooses the sizes that the user left open, and refuses those that cannot work."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from autodeploy.args import LlmArgs
from autodeploy.errors import DeploymentError, OptionError
from autodeploy.report import size_text

logger = logging.getLogger(__name__)

DEFAULT_SEQ_LEN = 8192  # For a model that states no limit.


def check_weights_fit(args: LlmArgs, needed: int, available: int, could_be_narrower: bool) -> None:
    if needed > available:
        narrower = 'dtype="bfloat16", which halves them, ' if could_be_narrower else ""
        raise DeploymentError(
            f"The weights of {args.model!r} need {size_text(needed)}, and {size_text(available)} of memory is"
            f" available. Use {narrower}a smaller model, or a machine or container with more memory."
        )


def wanted_seq_len(args: LlmArgs, model_limit: int | None) -> int:
    if args.max_seq_len and model_limit and args.max_seq_len > model_limit:
        raise OptionError(
            f"max_seq_len={args.max_seq_len} exceeds the {model_limit} positions that this model can run. Lower it, or"
            " raise max_position_embeddings in model_kwargs if its RoPE scaling reaches further."
        )
    return args.max_seq_len or model_limit or DEFAULT_SEQ_LEN


def count_pages(args: LlmArgs, seq_len: int, bytes_per_token: int, free_bytes: int) -> int:
    """As many as the share of free memory holds, but no more than a full batch of full sequences can use."""
    config, size = args.kv_cache_config, args.kv_cache_config.tokens_per_block
    assert args.max_batch_size
    assert config.free_gpu_memory_fraction
    affordable = int(free_bytes * config.free_gpu_memory_fraction) // max(1, bytes_per_token * size)
    if affordable < 1:
        raise DeploymentError(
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
def out_of_memory(doing: str, settings: str) -> Iterator[None]:
    """PyTorch, the CUDA driver, cuBLAS and the system each raise an error of their own for it."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        if not re.search("out of memory|ALLOC_FAILED|allocate memory", str(error)):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the tensors.
        raise DeploymentError(f"Memory ran out while {doing}. Lower {settings}.") from None

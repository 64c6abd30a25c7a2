"""How much memory a token takes in the KV cache."""

import torch

from autodeploy.backends.program import aligned
from autodeploy.plan import CacheSpec, LatentSpec


def head_bytes(spec: CacheSpec, dtype: torch.dtype) -> int:
    """For one token and one head. As integers, the key and the value each have a float32 scale."""
    width = spec.key_dim if isinstance(spec, LatentSpec) else spec.key_dim + aligned(spec.value_dim)
    return width * dtype.itemsize + 8 * (not dtype.is_floating_point)


def cache_bytes_per_token(caches: list[CacheSpec], dtype: torch.dtype) -> int:
    return sum(spec.heads * head_bytes(spec, dtype) for spec in caches)

"""How much memory a token takes in the KV cache."""

import torch

from autodeploy.backends.program import aligned
from autodeploy.plan import CacheSpec, LatentSpec


def head_bytes(spec: CacheSpec, dtype: torch.dtype) -> int:
    """The bytes that one token takes in one head of a layer, in a cache of type `dtype`."""
    width = spec.key_dim
    if not isinstance(spec, LatentSpec):  # A latent's value is a part of its key.
        width += aligned(spec.value_dim)
    num_bytes = width * dtype.itemsize
    if not dtype.is_floating_point:  # The key and the value each have a float32 scale.
        num_bytes += 2 * torch.float32.itemsize
    return num_bytes


def cache_bytes_per_token(caches: list[CacheSpec], dtype: torch.dtype) -> int:
    """The bytes that one token takes in all heads of these layers, in a cache of type `dtype`."""
    return sum(spec.heads * head_bytes(spec, dtype) for spec in caches)


def largest_cache(caches: list[CacheSpec], dtype: torch.dtype) -> CacheSpec:
    """The layer in which a token takes the most bytes."""
    return max(caches, key=lambda spec: spec.heads * head_bytes(spec, dtype))

"""Gives each layer its KV cache, which layers of different groups share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autodeploy.backends.cache_size import largest_cache
from autodeploy.backends.program import Limits
from autodeploy.ops.state import PagedCache
from autodeploy.plan import CacheSpec, LatentSpec


def layer_caches(
    allocate: Callable[[list[CacheSpec], Limits], list[PagedCache]],
    view_as: Callable[[PagedCache, CacheSpec], PagedCache],
    specs: list[CacheSpec],
    limits: Limits,
) -> list[PagedCache]:
    """Returns a cache for each spec. With `LayerGroups`, the first layers of all groups share one, and so on.

    Args:
        allocate: Makes a cache of `limits.num_blocks` for each spec, in the backend's layout.
        view_as: Returns a cache of a shape that is no larger, whose blocks lie within those of the given one.
        specs: The layers.
        limits: The size of the cache, and the groups.
    """
    groups = limits.layer_groups
    if groups is None:
        return allocate(specs, limits)
    largest = largest_cache(specs, limits.cache_dtype)
    shared = allocate([largest] * groups.size, replace(limits, num_blocks=limits.num_blocks * groups.count))
    caches = []
    for layer, (spec, group) in enumerate(zip(specs, groups.of_layers, strict=True)):
        cache = shared[groups.of_layers[:layer].count(group)]
        if replace(spec, window=largest.window) != largest:
            cache = view_as(cache, spec)
        caches.append(replace(cache, group=group))
    return caches


def can_view_heads_as(larger: CacheSpec, spec: CacheSpec, has_scales: bool) -> bool:
    """Whether `view_heads_as` can give a cache of one shape another."""
    if type(larger) is not type(spec) or larger.heads * larger.key_dim % spec.key_dim:
        return False
    if has_scales and larger.key_dim != spec.key_dim:
        return False
    return larger.key_dim * spec.value_dim == larger.value_dim * spec.key_dim


def view_heads_as(cache: PagedCache, spec: CacheSpec) -> PagedCache:
    """Cuts each block of a contiguous cache into heads of another size, and returns the first of those heads."""
    block_size = cache.keys.shape[2]
    keys = cache.keys.view(len(cache.keys), -1, block_size, spec.key_dim)
    if isinstance(spec, LatentSpec):
        values = keys[..., : spec.value_dim]
    else:
        values = cache.values.view(*keys.shape[:3], spec.value_dim)
    scales = {"key_scales": cache.key_scales, "value_scales": cache.value_scales}
    parts: dict[str, Any] = {"keys": keys, "values": values, **scales}
    first_heads = {name: part[:, : spec.heads] for name, part in parts.items() if part is not None}
    return replace(cache, **first_heads)

"""Gives each layer its KV cache, which layers of different groups share."""

from collections.abc import Callable
from dataclasses import replace

from autodeploy.backends.program import Limits
from autodeploy.ops.state import PagedCache
from autodeploy.plan import CacheSpec


def layer_caches(
    allocate: Callable[[list[CacheSpec], Limits], list[PagedCache]], specs: list[CacheSpec], limits: Limits
) -> list[PagedCache]:
    """Returns a cache for each spec. With `LayerGroups`, the first layers of all groups share one, and so on.

    Args:
        allocate: Makes a cache of `limits.num_blocks` for each spec, in the backend's layout.
        specs: The layers. With groups, they all have one shape.
        limits: The size of the cache, and the groups.
    """
    groups = limits.layer_groups
    if groups is None:
        return allocate(specs, limits)
    shared = allocate(specs[: groups.size], replace(limits, num_blocks=limits.num_blocks * groups.count))
    places = [groups.of_layers[:layer].count(group) for layer, group in enumerate(groups.of_layers)]
    return [replace(shared[place], group=group) for place, group in zip(places, groups.of_layers, strict=True)]

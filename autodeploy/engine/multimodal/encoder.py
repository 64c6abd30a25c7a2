"""Runs the vision encoder a tile at a time, and caches its features."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from cachetools import LRUCache

from autodeploy.engine.multimodal.inputs import Tile
from autodeploy.errors import RequestError
from autodeploy.utils.time_slices import SlicedCall

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.factories.vision import Encode

CACHE_BYTES = 256 * 2**20  # Open requests keep their own features besides.


@dataclass
class _Encoding:
    """A tile on which the encoder has begun."""

    tiles: list[Tile]  # It and its duplicates in the same request.
    call: SlicedCall[Tensor]


class VisionEncoder:
    """A model's vision encoder, with a cache of the features that it computed last.

    It works on one tile at a time, and can pause inside it.

    Attributes:
        load_again: Loads the same encoder with other weights, which it reads by name. The loader sets it.
    """

    def __init__(self, encode: Encode) -> None:
        self.load_again: Callable[[Callable[[str], Tensor]], VisionEncoder] | None = None
        self._encode = encode
        self._cache: LRUCache[bytes, Tensor] = LRUCache(CACHE_BYTES, getsizeof=lambda features: features.nbytes)
        self._paused: _Encoding | None = None

    @property
    def is_paused(self) -> bool:
        """Whether it has begun a tile, and not finished it."""
        return self._paused is not None

    def fill_from_cache(self, tiles: list[Tile]) -> list[Tile]:
        """Gives the tiles the features that are cached, and returns those that still have none."""
        for tile in tiles:
            features = self._cache.get(tile.key)
            if features is not None:
                _set_features(tile, features)
        return [tile for tile in tiles if tile.features is None]

    def encode_next(self, tiles: list[Tile], seconds: float | None = None) -> None:
        """Works on the tile that it has begun, or else on the first of these that is not cached, if there is one.

        Args:
            tiles: Those that a request still needs. The duplicates of a tile get its features too.
            seconds: About how long it may work before it pauses. By default it finishes the tile.

        Raises:
            RequestError: If the features are not finite, or do not match the tile's placeholders.
        """
        encoding = self._paused
        self._paused = None
        if encoding is None:
            tiles = self.fill_from_cache(tiles)
            if not tiles:
                return
            duplicates = [tile for tile in tiles if tile.key == tiles[0].key]
            encoding = _Encoding(duplicates, SlicedCall(partial(self._encode, tiles[0].inputs)))
        features = encoding.call.run_for(math.inf if seconds is None else seconds)
        if features is None:
            self._paused = encoding
        else:
            self._store(encoding.tiles, features)

    def drop_paused(self) -> None:
        """Gives up the tile that it has begun, if there is one."""
        self._paused = None

    def replace_weights(self, read: Callable[[str], Tensor]) -> None:
        """Loads all its weights anew, and forgets the features that it has cached. No tile may be waiting."""
        assert self.load_again
        self._paused = None
        self._cache.clear()
        del self._encode  # The two need not fit in memory together.
        self._encode = self.load_again(read)._encode

    def _store(self, tiles: list[Tile], features: Tensor) -> None:
        if not features.isfinite().all():
            raise RequestError(
                'The vision encoder gave values that are not finite. dtype="float32" avoids an overflow.'
            )
        if features.nbytes <= self._cache.maxsize:
            self._cache[tiles[0].key] = features
        for tile in tiles:
            _set_features(tile, features)


def _set_features(tile: Tile, features: Tensor) -> None:
    if len(features) != len(tile.rows):
        raise RequestError(f"The vision encoder gave {len(features)} embeddings for {len(tile.rows)} placeholders.")
    tile.features = features
    tile.inputs = {}

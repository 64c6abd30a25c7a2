"""Runs the vision encoder a tile at a time, and caches its features."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cachetools import LRUCache

from autodeploy.engine.multimodal.inputs import Tile
from autodeploy.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.factories.vision import Encode

CACHE_BYTES = 256 * 2**20  # Open requests keep their own features besides.


class VisionEncoder:
    """A model's vision encoder, with a cache of the features that it computed last."""

    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._cache: LRUCache[bytes, Tensor] = LRUCache(CACHE_BYTES, getsizeof=lambda features: features.nbytes)

    def fill_from_cache(self, tiles: list[Tile]) -> list[Tile]:
        """Gives the tiles the features that are cached, and returns those that still have none."""
        for tile in tiles:
            features = self._cache.get(tile.key)
            if features is not None:
                _set_features(tile, features)
        return [tile for tile in tiles if tile.features is None]

    def encode_next(self, tiles: list[Tile]) -> None:
        """Encodes the first of the tiles that is not cached, if there is one. Its duplicates get the features too.

        Raises:
            RequestError: If the features are not finite, or do not match the tile's placeholders.
        """
        tiles = self.fill_from_cache(tiles)
        if not tiles:
            return
        key = tiles[0].key
        features = self._encode(tiles[0].inputs)
        if not features.isfinite().all():
            raise RequestError(
                'The vision encoder gave values that are not finite. dtype="float32" avoids an overflow.'
            )
        if features.nbytes <= self._cache.maxsize:
            self._cache[key] = features
        for tile in tiles:
            if tile.key == key:
                _set_features(tile, features)


def _set_features(tile: Tile, features: Tensor) -> None:
    if len(features) != len(tile.rows):
        raise RequestError(f"The vision encoder gave {len(features)} embeddings for {len(tile.rows)} placeholders.")
    tile.features = features
    tile.inputs = {}

"""Runs the vision tower a tile at a time, and remembers what it gave."""

from collections import OrderedDict

from torch import Tensor

from autodeploy.engine.multimodal.inputs import Tile
from autodeploy.errors import RequestError
from autodeploy.factories.vision import Encode

CACHE_BYTES = 256 * 2**20  # Open requests keep their own features besides.


class VisionEncoder:
    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()  # Least recently used first.
        self.num_bytes = 0

    def fill_from_cache(self, tiles: list[Tile]) -> list[Tile]:
        """Gives the tiles the features that are known, and returns those that still have none."""
        for tile in tiles:
            if tile.key in self._cache:
                self._cache.move_to_end(tile.key)
                _give(tile, self._cache[tile.key])
        return [tile for tile in tiles if tile.features is None]

    def encode_next(self, tiles: list[Tile]) -> None:
        """Encodes one of the tiles at the most."""
        if not (tiles := self.fill_from_cache(tiles)):
            return
        features = self._encode(tiles[0].inputs)
        if not features.isfinite().all():
            raise RequestError('The vision tower gave values that are not finite. dtype="float32" avoids an overflow.')
        self._cache[tiles[0].key] = features
        self.num_bytes += features.nbytes
        try:
            self.fill_from_cache(tiles)
        finally:
            while self.num_bytes > CACHE_BYTES:
                self.num_bytes -= self._cache.popitem(last=False)[1].nbytes


def _give(tile: Tile, features: Tensor) -> None:
    if len(features) != len(tile.rows):
        raise RequestError(f"The vision tower gave {len(features)} embeddings for {len(tile.rows)} placeholders.")
    tile.features = features
    tile.inputs = {}

"""A request's images as the engine takes them: what to encode, and what it means for each token."""

from __future__ import annotations

import hashlib
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

from autodeploy.core.step_input import StepInput
from autodeploy.errors import InvalidRequestError
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.factories.vision import Vision


@dataclass(eq=False)
class Tile:
    """The least that the vision encoder can encode alone: a crop, an image, or all images of a prompt."""

    key: bytes  # A digest of its inputs and the request's salt.
    inputs: dict[str, Tensor]  # Dropped once it has its features.
    rows: list[int]  # The prompt's tokens that its features replace.
    features: Tensor | None = None


@dataclass
class MultimodalInputs:
    """The images of one request."""

    tiles: list[Tile] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # Positions with bidirectional attention.
    positions: Tensor | None = None  # [prompt token, axis], where the model does not just count.
    offset: int = 0  # Is added to the positions after the prompt.
    module_inputs: dict[str, Tensor] = field(default_factory=dict)  # In transformers mode, all goes to the module.

    def unencoded_tiles(self, position: int) -> list[Tile]:
        """Returns the tiles that must be encoded before the tokens from this position on can run."""
        return [tile for tile in self.tiles if tile.features is None and tile.rows[-1] >= position]

    def extra_hash_keys(self) -> dict[int, bytes]:
        """Returns each tile's key, at the position of the first token that attends to the tile."""
        keys: dict[int, bytes] = {}
        for tile in self.tiles:
            position = tile.rows[0]
            for span in self.spans:
                if position in span:
                    position = span.start
                    break
            keys[position] = keys.get(position, b"") + tile.key
        return keys

    def add_to_step(self, step: StepInput) -> None:
        """Puts the images into the chunk that was added to the step last."""
        first_row = step.query_starts[-2]
        stop = step.context_lengths[-1]
        start = stop - (len(step.token_ids) - first_row)
        shift = first_row - start  # From a position in the sequence to its row in the step.
        if not self.module_inputs:
            for span in self.spans:
                if start <= span.start < stop:
                    step.set_horizon(range(span.start + shift, span.stop + shift), span.stop - 1)
        elif start == 0:
            step.module_inputs[len(step.context_lengths) - 1] = self.module_inputs
        if self.positions is not None:
            step.set_positions(self._position_ids(self.positions, start, stop))
        self._add_features(step, start, stop, shift)

    def _position_ids(self, prompt_positions: Tensor, start: int, stop: int) -> list[int]:
        """Returns the position ids of a chunk, [token][axis]. After the prompt, all axes count up together."""
        num_prompt_tokens, num_axes = prompt_positions.shape
        position_ids: list[int] = prompt_positions[start:stop].flatten().tolist()
        for position in range(max(start, num_prompt_tokens), stop):
            position_ids += [position + self.offset] * num_axes
        return position_ids

    def _add_features(self, step: StepInput, start: int, stop: int, shift: int) -> None:
        parts = []
        for tile in self.tiles:
            if tile.rows[0] < stop and start <= tile.rows[-1]:
                assert tile.features is not None
                inside = slice(bisect_left(tile.rows, start), bisect_left(tile.rows, stop))
                step.embedding_rows.extend(row + shift for row in tile.rows[inside])
                parts.append(tile.features[inside])
        if not parts:
            return
        if step.embeddings is not None:
            parts.insert(0, step.embeddings)
        step.embeddings = torch.cat(parts)


def build_graph_inputs(
    vision: Vision, token_ids: list[int], data: dict[str, Tensor], salt: bytes, longest_span: int
) -> MultimodalInputs:
    """Does the work of `MultimodalSupport.build_inputs` in graph mode, where the engine runs the vision encoder.

    `longest_span` is 0 for a model whose attention is causal inside an image too.
    """
    rows = [row for row, token in enumerate(token_ids) if token == vision.token_id]
    if not rows:
        raise InvalidRequestError("The prompt has images, and no placeholder that says where they go.")
    runs = consecutive_runs(rows)
    spans: list[range] = []
    if longest_span:
        spans = runs
        longest_run = max(map(len, runs))
        if longest_run > longest_span:
            raise InvalidRequestError(
                f"An image has {longest_run} tokens that see one another, and a step has room for {longest_span}."
                ' Ask the processor for fewer, or start with mode="transformers".'
            )
    parts = _split_with_rows(vision.tower_inputs(data), rows, runs)
    tiles = [Tile(_digest(inputs, salt), inputs, tile_rows) for inputs, tile_rows in parts]
    positions, offset = vision.positions(token_ids, data)
    return MultimodalInputs(tiles, spans, positions, offset)


def consecutive_runs(rows: list[int]) -> list[range]:
    """Groups ascending numbers into ranges: [1, 2, 5] gives [range(1, 3), range(5, 6)]."""
    starts = [index for index, row in enumerate(rows) if index == 0 or row != rows[index - 1] + 1]
    return [range(rows[start], rows[stop - 1] + 1) for start, stop in pairwise([*starts, len(rows)])]


def _split_with_rows(
    inputs: dict[str, Tensor], rows: list[int], runs: list[range]
) -> list[tuple[dict[str, Tensor], list[int]]]:
    """Splits the encoder's inputs into tiles, each with its rows. If the shapes do not tell, there is one tile."""
    pixels_name = max(inputs, key=lambda name: (inputs[name].is_floating_point(), inputs[name].numel()))
    parts = _split_batch(inputs, pixels_name)
    other_names = [name for name in inputs if name != pixels_name]
    differ_only_in_pixels = all(part[name].equal(parts[0][name]) for part in parts for name in other_names)
    if differ_only_in_pixels and len(rows) % len(parts) == 0:
        size = len(rows) // len(parts)
        return [(part, rows[index * size : (index + 1) * size]) for index, part in enumerate(parts)]
    if len(parts) == len(runs):
        return [(part, list(run)) for part, run in zip(parts, runs, strict=True)]
    return [(inputs, rows)]


def _split_batch(inputs: dict[str, Tensor], pixels_name: str) -> list[dict[str, Tensor]]:
    """Splits the inputs along an axis that all the tensors share, if there is one.

    That is safe, because an encoder cannot tell how its batch is grouped, except by another shape.
    """
    pixels = inputs[pixels_name]
    tensors = inputs.values()
    if pixels.ndim == 2:  # The patches of all images follow one another, and a second tensor has each image's grid.
        others = [tensor for name, tensor in inputs.items() if name != pixels_name]
        patch_counts = []
        if len(others) == 1 and others[0].ndim == 2:
            patch_counts = others[0].prod(1).tolist()
        if sum(patch_counts) != len(pixels):
            return [inputs]
        pieces = [tensor.split(patch_counts if name == pixels_name else 1) for name, tensor in inputs.items()]
    else:  # [tile, ...], or [1, tile, ...].
        has_leading_one = pixels.ndim == 5 and all(tensor.ndim >= 4 and len(tensor) == 1 for tensor in tensors)
        axis = 1 if has_leading_one else 0
        if len({tensor.shape[: axis + 1] for tensor in tensors}) > 1:
            return [inputs]
        pieces = [tensor.split(1, axis) for tensor in tensors]
    return [dict(zip(inputs, part, strict=True)) for part in zip(*pieces, strict=True)]


def _digest(inputs: dict[str, Tensor], salt: bytes) -> bytes:
    layout = [(name, tensor.shape, tensor.dtype) for name, tensor in inputs.items()]
    digest = hashlib.blake2b(repr((salt, layout)).encode())
    for tensor in inputs.values():
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy(force=True).data)
    return digest.digest()[:16]

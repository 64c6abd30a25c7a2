"""A request's images as the engine takes them: what to encode, and what it means for each token."""

import hashlib
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from autodeploy.core.step_input import StepInput
from autodeploy.errors import InvalidRequestError
from autodeploy.factories.vision import Vision


@dataclass(eq=False)
class Tile:
    """The least that the vision tower can encode alone: a crop, an image, or all images of a prompt."""

    key: bytes  # A digest of its inputs and the request's salt.
    inputs: dict[str, Tensor]  # Dropped once it has its features.
    rows: list[int]  # The prompt's tokens that its features replace.
    features: Tensor | None = None


@dataclass
class MultimodalInputs:
    tiles: list[Tile] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # In which attention goes both ways.
    positions: Tensor | None = None  # [prompt token, axis], where the model does not just count.
    offset: int = 0  # Is added to the positions after the prompt.
    module_inputs: dict[str, Tensor] = field(default_factory=dict)  # In transformers mode, all goes to the module.

    def unencoded_tiles(self, position: int) -> list[Tile]:
        """The tiles that must be encoded before the tokens from this position on can run."""
        return [tile for tile in self.tiles if tile.features is None and tile.rows[-1] >= position]

    def extra_hash_keys(self) -> dict[int, bytes]:
        """Each tile's key, at the first token that sees the tile."""
        marks: dict[int, bytes] = {}
        for tile in self.tiles:
            at = next((span.start for span in self.spans if tile.rows[0] in span), tile.rows[0])
            marks[at] = marks.get(at, b"") + tile.key
        return marks

    def add_to_step(self, step: StepInput) -> None:
        """Puts the images into the sequence that was added to the step last."""
        first = step.query_starts[-2]
        stop = step.context_lengths[-1]
        start = stop - (len(step.token_ids) - first)
        if self.module_inputs:
            if start == 0:
                step.module_inputs[len(step.context_lengths) - 1] = self.module_inputs
        else:
            for span in self.spans:
                if start <= span.start < stop:
                    step.set_horizon(range(first + span.start - start, first + span.stop - start), span.stop - 1)
        if self.positions is not None:
            later = range(max(start, len(self.positions)) + self.offset, stop + self.offset)
            axes = range(self.positions.shape[1])
            step.set_positions(
                self.positions[start:stop].flatten().tolist() + [position for position in later for _ in axes]
            )
        parts = []
        for tile in self.tiles:
            if tile.rows[0] < stop and start <= tile.rows[-1]:
                assert tile.features is not None
                inside = slice(bisect_left(tile.rows, start), bisect_left(tile.rows, stop))
                step.embedding_rows.extend(first + row - start for row in tile.rows[inside])
                parts.append(tile.features[inside])
        if parts:
            step.embeddings = torch.cat(parts if step.embeddings is None else [step.embeddings, *parts])


def lay_out(
    vision: Vision, token_ids: list[int], data: dict[str, Tensor], salt: bytes, longest_span: int
) -> MultimodalInputs:
    """For graph mode. `longest_span` is 0 for a model whose attention is causal inside an image too."""
    rows = [row for row, token in enumerate(token_ids) if token == vision.token_id]
    if not rows:
        raise InvalidRequestError("The prompt has images, and no placeholder that says where they go.")
    runs = consecutive_runs(rows)
    if longest_span and (longest := max(map(len, runs))) > longest_span:
        raise InvalidRequestError(
            f"An image has {longest} tokens that see one another, and a step has room for {longest_span}."
            ' Ask the processor for fewer, or start with mode="transformers".'
        )
    tiles = [Tile(_digest(part, salt), part, own) for part, own in _split(vision.encoder_inputs(data), rows, runs)]
    return MultimodalInputs(tiles, runs if longest_span else [], *vision.positions(token_ids, data))


def consecutive_runs(rows: list[int]) -> list[range]:
    starts = [at for at, row in enumerate(rows) if not at or row != rows[at - 1] + 1]
    return [range(rows[start], rows[stop - 1] + 1) for start, stop in pairwise([*starts, len(rows)])]


def _split(inputs: dict[str, Tensor], rows: list[int], runs: list[range]) -> list[tuple[dict[str, Tensor], list[int]]]:
    """The parts of the tower's inputs, each with its rows. One part, unless the shapes say which rows are whose."""
    pixels = max(inputs, key=lambda name: (inputs[name].is_floating_point(), inputs[name].numel()))
    parts = _parts(inputs, pixels)
    alike = all(part[name].equal(parts[0][name]) for part in parts for name in part if name != pixels)
    if alike and len(rows) % len(parts) == 0:
        size = len(rows) // len(parts)
        return [(part, rows[at * size : (at + 1) * size]) for at, part in enumerate(parts)]
    return list(zip(parts, map(list, runs), strict=True)) if len(parts) == len(runs) else [(inputs, rows)]


def _parts(inputs: dict[str, Tensor], pixels: str) -> list[dict[str, Tensor]]:
    """Along an axis that all the tensors share. A tower cannot tell how its batch is grouped but by another shape."""
    tensors = inputs.values()
    others = [tensor for name, tensor in inputs.items() if name != pixels]
    if inputs[pixels].ndim == 2:  # All patches in one row, with the grid of each image.
        sizes = others[0].prod(1).tolist() if len(others) == 1 and others[0].ndim == 2 else []
        if sum(sizes) != len(inputs[pixels]):
            return [inputs]
        pieces = [tensor.split(sizes if name == pixels else 1) for name, tensor in inputs.items()]
    else:  # [tile, ...], or [1, tile, ...].
        axis = int(all(x.ndim >= 4 and len(x) == 1 for x in tensors) and inputs[pixels].ndim == 5)
        if len({tensor.shape[: axis + 1] for tensor in tensors}) > 1:
            return [inputs]
        pieces = [tensor.split(1, axis) for tensor in tensors]
    return [dict(zip(inputs, piece, strict=True)) for piece in zip(*pieces, strict=True)]


def _digest(inputs: dict[str, Tensor], salt: bytes) -> bytes:
    digest = hashlib.blake2b(repr((salt, [(name, x.shape, x.dtype) for name, x in inputs.items()])).encode())
    for tensor in inputs.values():
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy(force=True).data)
    return digest.digest()[:16]

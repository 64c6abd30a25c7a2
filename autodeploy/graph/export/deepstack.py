"""Traces a text model whose first layers each add further features of an image to their output (DeepStack).

A step's embeddings then have one part for the token embedding, and one more for each such layer. The trace widens the
token embedding with zeros, so that one "overlay" brings in all parts, and a text token adds zeros.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.graph.probe import Forward


def with_deepstack(forward: Forward, embedding: nn.Module, layers: Sequence[nn.Module]) -> tuple[Forward, nn.Module]:
    """Returns what `capture` takes in place of `forward` and `embedding`.

    Args:
        forward: Calls the model on text.
        embedding: The model's token embedding.
        layers: The layers to whose outputs the features are added, in the order of those features.
    """
    widened_embedding = nn.Identity()
    parts: list[Tensor] = []

    def widen(module: nn.Module, args: Any, x: Tensor) -> Tensor:
        widened = widened_embedding(torch.cat([x] + [x * 0] * len(layers), dim=-1))
        parts[:] = widened.split(x.shape[-1], dim=-1)
        return parts[0]

    def add_part(index: int, module: nn.Module, args: Any, x: Tensor) -> Tensor:
        return x + parts[index]

    def forward_with_hooks(model: nn.Module, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        with ExitStack() as hooks:
            hooks.enter_context(embedding.register_forward_hook(widen))
            for index, layer in enumerate(layers, start=1):
                hooks.enter_context(layer.register_forward_hook(partial(add_part, index)))
            return forward(model, input_ids, position_ids)

    return forward_with_hooks, widened_embedding

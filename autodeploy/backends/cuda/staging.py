"""Sends the metadata of a step to the device in one copy."""

from array import array

import torch

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.program import Limits, aligned
from autodeploy.core.step_input import ROUTE_WIDTH, StepInput
from autodeploy.ops.state import INDEX_FIELDS, Batch

# Only `block_table` varies in size between steps of one shape. With it last, all fields keep their addresses.
_ORDER = sorted(INDEX_FIELDS, key=lambda name: name == "block_table")
# What rounds a length up to a multiple of 4. Triton compiles another variant for a pointer that is not aligned.
_GAPS = [array("i", [0] * (-length % 4)) for length in range(4)]


class StagingBuffer:
    """One int32 buffer on the device that holds all index fields of a step. CUDA graphs read their inputs here."""

    def __init__(self, gpu: Gpu, limits: Limits, position_axes: int) -> None:
        self.gpu = gpu
        size = (len(_ORDER) + position_axes) * aligned(max(limits.max_tokens, limits.max_sequences) + 3)
        size += limits.max_sequences * limits.blocks_per_sequence + limits.max_tokens  # Padding has blocks too.
        size += ROUTE_WIDTH * (limits.max_sequences + 2)
        size *= limits.num_layer_groups
        self._layer_groups = limits.layer_groups
        self.buffer = torch.zeros(size, dtype=torch.int32, device=gpu.device)

    def send(self, step: StepInput) -> list[int]:
        """Queues the copy of the step to the buffer, and returns where each field starts."""
        return self._send(self._spread(step))

    def _spread(self, step: StepInput) -> StepInput:
        return self._layer_groups.spread(step) if self._layer_groups else step

    def _send(self, step: StepInput) -> list[int]:
        packed = array("i")
        starts = []
        for name in _ORDER:
            packed += _GAPS[len(packed) % 4]
            starts.append(len(packed))
            packed += getattr(step, name)
        host = self.gpu.pinned(torch.frombuffer(packed, dtype=torch.int32))
        self.buffer[: len(packed)].copy_(host, non_blocking=True)
        return starts

    def batch(self, step: StepInput) -> Batch:
        """Sends the step, and returns views of it. They also show any later step of the same shape."""
        step = self._spread(step)
        views = {}
        for name, start in zip(_ORDER, self._send(step), strict=True):
            if name == "block_table":
                views[name] = self.buffer[start:]
            else:
                views[name] = self.buffer[start : start + len(getattr(step, name))]
        embeddings = step.embeddings
        if embeddings is not None:
            embeddings = embeddings.to(self.gpu.device)
        return Batch(**views, embeddings=embeddings)

"""Samples logits in C. What stays the same from one step to the next is prepared once."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library, ffi


class CpuSampler:
    """The SAMPLE instruction for one tensor of logits. It is reused for as long as steps give that tensor."""

    def __init__(self, logits: Tensor, library: Library, workspace: Any) -> None:
        self.logits = logits
        self._library = library
        self._workspace = workspace
        self._rows, width = logits.shape
        assert logits.dtype == torch.float32
        assert logits.stride(1) == 1
        assert width <= workspace.own_floats
        fields = {"logits": [library.pointer(logits), logits.stride(0)]}
        self._instructions = ffi.new("Instruction[]", [{"kernel": library.c.SAMPLE, "width": width, "sample": fields}])
        self._fields = self._instructions[0].sample
        self._batch = ffi.new("Batch *", {"num_tokens": self._rows})
        # Tensors for the tokens of later steps, with their pointers. They are made many at once, which is cheaper.
        self._spare_outputs: list[tuple[Tensor, Any]] = []
        self._has_run = False

    def run(self, settings: Tensor | None) -> Tensor:
        """Samples the current values of the logits, as `ops.sampling.sample` does, into a tensor of their own."""
        pointer = self._library.pointer
        if not self._spare_outputs:
            count = 32 if self._has_run else 1
            tensors = torch.empty(count, self._rows, dtype=torch.int32).unbind()
            self._spare_outputs = [(tensor, pointer(tensor)) for tensor in tensors]
            self._has_run = True
        tokens, self._fields.tokens = self._spare_outputs.pop()
        self._fields.settings = [pointer(settings), 0 if settings is None else settings.stride(0)]
        self._library.replay(self._instructions, self._batch, self._workspace)
        return tokens

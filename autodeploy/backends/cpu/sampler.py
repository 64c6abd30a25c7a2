"""Samples logits in C. What stays the same from one step to the next is prepared once."""

from typing import Any

import numpy

from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.core.sampling_settings import Settings
from autodeploy.core.values import Values
from autodeploy.utils.lazy_torch import torch


class CpuSampler:
    """The SAMPLE instruction for one tensor or array of logits. It is reused for as long as steps give that object."""

    def __init__(self, logits: Values, library: Library, workspace: Any) -> None:
        self.logits = logits
        self._library = library
        self._workspace = workspace
        array = numpy.asarray(logits)
        self._rows = len(array)
        width = array.shape[1]
        assert array.dtype == numpy.float32
        assert array[:1].flags.c_contiguous
        assert width <= workspace.own_floats
        fields = {"logits": [library.pointer(logits), array.strides[0] // array.itemsize]}
        self._instructions = ffi.new("Instruction[]", [{"kernel": library.c.SAMPLE, "width": width, "sample": fields}])
        self._fields = self._instructions[0].sample
        self._batch = ffi.new("Batch *", {"num_tokens": self._rows})
        # Room for the tokens of later steps, with its pointers. It is made for many at once, which is cheaper.
        self._spare_outputs: list[tuple[Values, Any]] = []
        self._has_run = False

    def run(self, settings: Values | None) -> Any:
        """Samples the current values of the logits, as `ops.sampling.sample` does. `settings` must be contiguous.

        Returns:
            The tokens, in a new tensor if the logits are one, and else in a new array.
        """
        pointer = self._library.pointer
        if not self._spare_outputs:
            count = 32 if self._has_run else 1
            outputs: Any = numpy.empty((count, self._rows), numpy.int32)
            if not isinstance(self.logits, numpy.ndarray):
                outputs = torch.from_numpy(outputs)
            self._spare_outputs = [(output, pointer(output)) for output in outputs]
            self._has_run = True
        tokens, self._fields.tokens = self._spare_outputs.pop()
        self._fields.settings = [pointer(settings), len(Settings._fields)]
        self._library.replay(self._instructions, self._batch, self._workspace)
        return tokens

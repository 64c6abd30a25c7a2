"""The CUDA graphs of a program: one for each size of a batch of decodes, and one for each bucket of other steps."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable

import torch

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.padding import StepShape
from autodeploy.core.step_input import StepInput
from autodeploy.errors import describe, is_out_of_memory
from autodeploy.ops.collective import Communicator

logger = logging.getLogger(__name__)


class CudaGraphs:
    def __init__(self, replays: dict[StepShape, Callable[[], None]], pads: bool = True) -> None:
        self.replays = replays
        self._pads = pads
        self._decodes = sorted(shape for shape in replays if shape.only_decodes)
        self._mixed = sorted(shape for shape in replays if not shape.only_decodes)

    def shape_for(self, step: StepInput) -> StepShape | None:
        """The smallest that holds the step, or None if it is to run op by op."""
        tokens = len(step.token_ids)
        only_decodes = tokens == len(step.context_lengths) == len(step.logit_rows)
        if step.embeddings is not None or (step.horizons and not only_decodes):  # A decode has nothing ahead of it.
            return None
        shapes = self._decodes if only_decodes else self._mixed
        index = bisect_left(shapes, (tokens,))
        return shapes[index] if index < len(shapes) and (self._pads or shapes[index].tokens == tokens) else None


def capture(
    gpu: Gpu,
    communicator: Communicator | None,
    shapes: Iterable[StepShape],
    prepare: Callable[[StepShape], Callable[[], None]],
) -> dict[StepShape, Callable[[], None]]:
    """A replay for each shape, or none at all if a capture fails on any rank: NCCL wants all to launch alike.

    `prepare` gives the function to capture. The largest shape goes first, to lend its memory to the others.
    """
    replays = {}
    for shape in sorted(shapes, reverse=True):
        cause = None
        try:
            replays[shape] = gpu.capture(prepare(shape))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = describe(error)
        if communicator and communicator.all_reduce(torch.full((1, 1), float(bool(cause)), device=gpu.device)).item():
            cause = cause or "on another rank"
        if cause:
            logger.warning(
                "Capturing a CUDA graph failed (%s). Every step will run op by op, which gives the same results more"
                ' slowly. compile_backend="torch-simple" skips the attempt.',
                cause,
            )
            return {}
    return replays

"""The CUDA graphs of a program: one for each batch size of decodes, and one for each size bucket of mixed steps."""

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
    """The captured CUDA graphs of a program, and the choice of one for a step.

    Args:
        replays: For each shape, the function that replays its graph.
        pads: Whether a step may be padded to a larger number of tokens.
    """

    def __init__(self, replays: dict[StepShape, Callable[[], None]], pads: bool = True) -> None:
        self.replays = replays
        self._pads = pads
        self._decodes = sorted(shape for shape in replays if shape.only_decodes)
        self._mixed = sorted(shape for shape in replays if not shape.only_decodes)

    def shape_for(self, step: StepInput) -> StepShape | None:
        """The smallest shape that has a graph and holds the step, or None if the step must run eagerly."""
        tokens = len(step.token_ids)
        only_decodes = tokens == len(step.context_lengths) == len(step.logit_rows)
        if step.embeddings is not None or step.token_types:
            return None
        if step.horizons and not only_decodes:  # A decode has no later tokens to attend to, so its horizon is moot.
            return None
        shapes = self._decodes if only_decodes else self._mixed
        index = bisect_left(shapes, (tokens,))
        if index == len(shapes):
            return None
        shape = shapes[index]
        if shape.tokens != tokens and not self._pads:
            return None
        return shape


def capture(
    gpu: Gpu,
    communicator: Communicator | None,
    shapes: Iterable[StepShape],
    prepare: Callable[[StepShape], Callable[[], None]],
) -> dict[StepShape, Callable[[], None]]:
    """Captures a CUDA graph for each shape. The largest goes first, so that the others can use its memory.

    Args:
        gpu: The device to capture on.
        communicator: The other ranks, which capture the same shapes at the same time, or None.
        shapes: The shapes to capture.
        prepare: Gives the function to capture for a shape.

    Returns:
        The function that replays each shape. If a capture fails on any rank there are none at all, since NCCL wants
        all ranks to launch alike.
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
        if communicator:
            failed = torch.full((1, 1), float(bool(cause)), device=gpu.device)
            failed_anywhere = communicator.all_reduce(failed).item()
            if failed_anywhere and not cause:
                cause = "on another rank"
        if cause:
            logger.warning(
                "Capturing a CUDA graph failed (%s). Every step will run op by op, which gives the same results more"
                ' slowly. compile_backend="torch-simple" skips the attempt.',
                cause,
            )
            return {}
    return replays

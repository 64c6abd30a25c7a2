"""Verification in transformers mode: a way of calling the module against its own passes over whole sequences."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.backends.eager_module import ModuleProgram
from autodeploy.backends.tf32 import ieee_convolutions, ieee_matmuls
from autodeploy.core.report import Report
from autodeploy.errors import DeploymentError
from autodeploy.graph import probe as verify
from autodeploy.graph.lazy_weights import with_streamed_weights
from autodeploy.loader.verification import rounding
from autodeploy.ops.rounding import rounded

_KV_BLOCK_SIZE = 32  # The module keeps its own cache, so any will do.


def verify_way(program: ModuleProgram, probe: verify.Probe, expected: Tensor, report: Report) -> None:
    """`expected` is from whole passes in the module's type.

    In 16 bits those may differ from a correct way by more than the fixed limit. The way then has to hold in float32,
    and in 16 bits to stay within what rounding explains.
    """
    logits = verify.run_program(probe, program.forward_or_raise, _KV_BLOCK_SIZE)
    try:
        report.max_logprob_error = verify.compare(logits, expected, program.precision)
        return
    except DeploymentError as mismatch:
        if program.precision == torch.float32:
            raise
        try:
            with _in_float32(program):
                exact = whole_passes(program, probe)
                widened = verify.run_program(probe, program.forward_or_raise, _KV_BLOCK_SIZE)
        except RuntimeError:  # Its code insists on 16 bits, or there is no room for a widened weight.
            raise mismatch from None
    float32_error = verify.compare(widened, exact, torch.float32)
    samples = chain([expected], (_rounded_passes(program, probe, scale) for scale in rounding.SCALES))
    errors = rounding.compare(logits, exact, samples, program.precision)
    report.max_logprob_error = errors.max_logprob_error
    report.relative_kl = errors.relative_kl
    report.float32_logprob_error = float32_error


def whole_passes(program: ModuleProgram, probe: verify.Probe) -> Tensor:
    """The scored logits, with no cache."""
    if not program.cache_strategy.is_causal:  # Later tokens would change them.
        return torch.stack([program.whole_pass(probe.token_ids[s][: p + 1])[-1] for s, p in probe.scored])
    whole = cache(lambda sequence: program.whole_pass(probe.token_ids[sequence]))
    return torch.stack([whole(sequence)[position] for sequence, position in probe.scored])


@contextmanager
def _in_float32(program: ModuleProgram) -> Iterator[None]:
    """Each weight is widened only while an op uses it."""
    weights = program.module.state_dict()
    with with_streamed_weights(program.module, weights.__getitem__, program.device), ieee_matmuls, ieee_convolutions:
        yield


def _rounded_passes(program: ModuleProgram, probe: verify.Probe, scale: float) -> Tensor:
    """In float32, with the result of each part that has weights rounded to the module's type."""
    with ExitStack() as undo:
        for part in program.module.modules():
            if any(True for _ in part.parameters()):
                undo.enter_context(part.register_forward_hook(partial(_rounded, program.precision, scale)))
        undo.enter_context(_in_float32(program))
        return whole_passes(program, probe)


def _rounded(dtype: torch.dtype, scale: float, part: nn.Module, args: Any, result: Any) -> Any:
    is_float = isinstance(result, Tensor) and result.dtype == torch.float32
    return rounded(result, dtype, scale) if is_float else result

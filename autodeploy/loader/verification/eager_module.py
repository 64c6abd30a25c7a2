"""Verification in transformers mode: compares ways of using the module's cache with its passes over whole sequences."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.backends.eager_module import CacheStrategy, ModuleProgram
from autodeploy.backends.tf32 import ieee_convolutions, ieee_matmuls
from autodeploy.core.report import Report
from autodeploy.errors import DeploymentError, describe
from autodeploy.graph import probe as probes
from autodeploy.graph.lazy_weights import with_streamed_weights
from autodeploy.graph.probe import Probe
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader.verification import rounding
from autodeploy.loader.verification.multimodal import blaming_the_image, probe_for_module
from autodeploy.ops.rounding import rounded
from autodeploy.utils.oom import is_out_of_memory

_KV_BLOCK_SIZE = 32  # The module keeps its own cache, so any size will do.

_CHUNKS = CacheStrategy()
_CHUNKS_EXPLICIT = CacheStrategy(needs_explicit_inputs=True)
_SINGLE_TOKENS = CacheStrategy(takes_chunks=False)
_SINGLE_TOKENS_EXPLICIT = CacheStrategy(takes_chunks=False, needs_explicit_inputs=True)
_NO_CACHE = CacheStrategy(use_cache=False)
_NOT_CAUSAL = CacheStrategy(use_cache=False, is_causal=False)


def candidate_strategies(only_embeds: bool, has_topk_ties: bool) -> list[CacheStrategy]:
    """Returns the strategies to try, from the fastest to the slowest."""
    if only_embeds:
        return [_NO_CACHE]
    if has_topk_ties:
        return [_NOT_CAUSAL]
    return [_CHUNKS, _CHUNKS_EXPLICIT, _SINGLE_TOKENS, _SINGLE_TOKENS_EXPLICIT, _NO_CACHE, _NOT_CAUSAL]


def choose_strategy(
    model: str, program: ModuleProgram, strategies: list[CacheStrategy], probe: Probe, expected: Tensor, report: Report
) -> ModuleProgram:
    """Returns the program with the first strategy that passes verification.

    Args:
        model: The model's name, for the error.
        program: The loaded module.
        strategies: What to try, in order.
        probe: The sequences to run.
        expected: Their scored logits, from whole passes in the module's dtype.
        report: It gets the errors, and why any faster strategy failed.

    Raises:
        DeploymentError: No strategy passes.
    """
    failures: dict[CacheStrategy, str] = {}
    for strategy in strategies:
        candidate = program.with_strategy(strategy)
        failure = _try_strategy(candidate, probe, expected, report)
        if failure is None:
            report.uses_module_cache = strategy.use_cache
            report.module_cache_fault = _why_not_faster(strategy, failures)
            return candidate
        failures[strategy] = failure
    raise DeploymentError(
        f"The code of {model!r} does not agree with itself, even with no cache: {failures[strategies[-1]]}."
    )


def verify_on_image(program: ModuleProgram, prompt: Processed) -> float:
    """Compares the program with transformers' `generate` on an image, and returns the largest error of any logprob."""
    try:
        probe = probe_for_module(program.module, prompt, program.device, program.precision)
    finally:
        program.take_attributes()
    steps = probe.steps(None, _KV_BLOCK_SIZE, len(prompt.token_ids), 1)
    logits = probes.run_steps(steps, program.forward_or_raise)
    program.forget(0)
    with blaming_the_image():
        return probes.compare(logits, probe.expected, program.precision)


def _try_strategy(program: ModuleProgram, probe: Probe, expected: Tensor, report: Report) -> str | None:
    """Returns why the program's strategy fails, or None if it passes."""
    strategy = program.cache_strategy
    try:
        if strategy.use_cache and not program.cache_bytes(2):
            return "it returns none"
        if not strategy.is_causal:  # Later tokens have changed the logits of the whole passes.
            expected = _whole_passes(program, probe)
        _verify_strategy(program, probe, expected, report)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error, DeploymentError):
            return str(error).rstrip(".")
        return describe(error)
    finally:
        for slot in range(probes.NUM_SEQUENCES):
            program.forget(slot)
    return None


def _why_not_faster(strategy: CacheStrategy, failures: dict[CacheStrategy, str]) -> str | None:
    """Returns why the module's cache is not used, or is continued only a token at a time."""
    if not strategy.is_causal:
        return "later tokens change the logits of earlier ones"
    if not strategy.use_cache:
        return failures.get(_SINGLE_TOKENS)
    if not strategy.takes_chunks:
        with_chunks = _CHUNKS_EXPLICIT if strategy.needs_explicit_inputs else _CHUNKS
        return f"prompts run whole, because with several tokens at once {failures[with_chunks]}"
    return None


def _verify_strategy(program: ModuleProgram, probe: Probe, expected: Tensor, report: Report) -> None:
    """Raises `DeploymentError` unless the program's steps agree with `expected`.

    In 16 bits, whole passes may differ from a correct strategy by more than the fixed tolerance. The strategy then has
    to hold in float32, and in 16 bits to stay within what rounding explains.
    """
    logits = probes.run_program(probe, program.forward_or_raise, _KV_BLOCK_SIZE)
    try:
        report.max_logprob_error = probes.compare(logits, expected, program.precision)
        return
    except DeploymentError as mismatch:
        if program.precision == torch.float32:
            raise
        try:
            with _in_float32(program):
                exact = _whole_passes(program, probe)
                float32_logits = probes.run_program(probe, program.forward_or_raise, _KV_BLOCK_SIZE)
        except RuntimeError:  # Its code insists on 16 bits, or there is no room for a weight in float32.
            raise mismatch from None
    float32_error = probes.compare(float32_logits, exact, torch.float32)
    samples = chain([expected], (_rounded_passes(program, probe, scale) for scale in rounding.SCALES))
    errors = rounding.compare(logits, exact, samples, program.precision)
    report.max_logprob_error = errors.max_logprob_error
    report.relative_kl = errors.relative_kl
    report.float32_logprob_error = float32_error


def _whole_passes(program: ModuleProgram, probe: Probe) -> Tensor:
    """Returns the probe's scored logits, computed with no cache."""

    @cache
    def whole_sequence(sequence: int) -> Tensor:
        return program.whole_pass(probe.token_ids[sequence])

    rows = []
    for sequence, position in probe.scored:
        if program.cache_strategy.is_causal:
            rows.append(whole_sequence(sequence)[position])
        else:  # Later tokens would change the row, so the pass ends at its token.
            rows.append(program.whole_pass(probe.token_ids[sequence][: position + 1])[-1])
    return torch.stack(rows)


@contextmanager
def _in_float32(program: ModuleProgram) -> Iterator[None]:
    """Makes the module compute in float32. Each weight is converted only while an op uses it."""
    weights = program.module.state_dict()
    with with_streamed_weights(program.module, weights.__getitem__, program.device), ieee_matmuls, ieee_convolutions:
        yield


def _rounded_passes(program: ModuleProgram, probe: Probe, scale: float) -> Tensor:
    """Runs whole passes in float32, rounding the output of each submodule that has weights to the module's dtype."""
    round_output = partial(_round_output, program.precision, scale)
    with ExitStack() as undo:
        for submodule in program.module.modules():
            if next(submodule.parameters(), None) is not None:
                undo.enter_context(submodule.register_forward_hook(round_output))
        undo.enter_context(_in_float32(program))
        return _whole_passes(program, probe)


def _round_output(dtype: torch.dtype, scale: float, submodule: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, Tensor) and output.dtype == torch.float32:
        return rounded(output, dtype, scale)
    return output

"""The self-test of the sampler's kernels, at the size of the model's vocabulary."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.cuda.self_test.selection import Candidate, first_agreeing
from autodeploy.backends.program import LogitKernels
from autodeploy.core.sampling_settings import Settings
from autodeploy.ops import logits, sampling

_DISAGREES = "disagrees with its PyTorch definition"
# For some of these the kernel finds the threshold in its registers, and for others it has to read the row again.
_SETTINGS = [
    Settings(),
    Settings(0.7, uniform=0.3),
    Settings(1, top_k=40, uniform=0.9),
    Settings(0.5, top_p=0.9, uniform=0.6),
    Settings(2, top_p=0.95, uniform=0.8),
    Settings(1.5, 5000, 0.9, 0.001, 0.5),
]
_SHARE = 1e-3  # Of a row's probability: by so much, sums in another order may move a threshold or a sample.


def choose_sampler(program: CudaProgram) -> None:
    """Tests `program.sample_kernel` and `program.logit_kernels`. A kernel that fails is replaced by its definition."""
    rows = 3 * torch.randn(len(_SETTINGS), program.logits.shape[1], generator=torch.Generator().manual_seed(0))
    rows[:, 1::7] = -torch.inf
    rows = rows.to(program.device)
    settings = torch.tensor(_SETTINGS, device=program.device)
    own = program.logit_kernels
    defined = LogitKernels.defined()
    with program.gpu.active():
        samples_agree = partial(_samples_agree, rows, settings)
        program.sample_kernel = _choose("sampling", program.sample_kernel, sampling.sample, samples_agree)
        program.logit_kernels = LogitKernels(
            _choose("penalties", own.penalize, defined.penalize, partial(_penalties_agree, rows)),
            _choose("masks", own.mask, defined.mask, partial(_masks_agree, rows)),
            _choose("logprobs", own.score, defined.score, partial(_scores_agree, rows)),
            _choose("top-k and top-p", own.cut_offs, defined.cut_offs, partial(_thresholds_agree, rows, settings)),
        )


def _choose(name: str, kernel: Candidate, definition: Candidate, agrees: Callable[[Candidate], bool]) -> Candidate:
    def fault(candidate: Candidate) -> str | None:
        return None if agrees(candidate) else _DISAGREES

    return first_agreeing(name, [kernel, definition], fault)


def _ints(values: Any, like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def _samples_agree(rows: Tensor, settings: Tensor, sample: Callable[..., Tensor]) -> bool:
    """Whether greedy rows get the best token, and each other row the token that its random number falls on."""
    best = sampling.sample(rows, None)
    tokens = sample(rows, settings)
    if not sample(rows, None).equal(best) or tokens[0] != best[0]:
        return False
    if not tokens.clamp(0, rows.shape[1] - 1).equal(tokens):
        return False
    weights = sampling.token_weights(rows, settings).double()
    shares = weights / weights.sum(1, keepdim=True)
    drawn = tokens.long().unsqueeze(1)
    own = shares.gather(1, drawn)
    stop = shares.cumsum(1).gather(1, drawn)
    draws = settings[:, -1:]
    is_right = (own > 0) & (stop - own - _SHARE <= draws) & (draws <= stop + _SHARE)
    return bool(is_right[1:].all())  # The first row is greedy.


def _thresholds_agree(rows: Tensor, settings: Tensor, cut_offs: Callable[..., Tensor]) -> bool:
    """Whether top-k and top-p keep the same tokens as by definition, but for a tiny share of the probability."""
    kept = rows >= cut_offs(rows, settings).unsqueeze(1)
    expected = rows >= sampling.cut_offs(rows, settings).unsqueeze(1)
    weights = sampling.token_weights(rows, settings, by_rank=False)
    differing = (weights * (kept != expected)).sum(1)
    return bool((differing <= _SHARE * weights.sum(1)).all())


def _scores_agree(rows: Tensor, score: Callable[..., Tensor]) -> bool:
    table = _ints([[2, 0], [0, -1]], rows)
    sampled = _ints([2], rows)
    top = min(5, rows.shape[1] // 2)
    actual = score(rows, table, sampled, top)
    expected = logits.score(rows, table, sampled, top)
    return torch.allclose(actual, expected, rtol=0, atol=1e-3)


def _penalties_agree(rows: Tensor, penalize: Callable[..., None]) -> bool:
    tokens = torch.arange(0, rows.shape[1], 3, dtype=torch.int32, device=rows.device)
    seen = torch.stack([tokens, tokens % 4], 1).repeat(2, 1, 1)
    penalties = rows.new_tensor([[1.3, 0.5, -0.2], [0.7, 0, 0]]).view(torch.int32)
    table = torch.cat([_ints([[3, 1, len(tokens), 0, 0, 9], [0, 0, 1, 0, 0, 2]], rows), penalties], 1)
    actual = rows.clone(), seen.clone()
    expected = rows.clone(), seen
    penalize(*actual, table, len(tokens))
    logits.penalize(*expected, table, len(tokens))
    return _is_close(actual[0], expected[0]) and actual[1].equal(expected[1])


def _masks_agree(rows: Tensor, mask: Callable[..., None]) -> bool:
    allowed = torch.arange(2 * (rows.shape[1] // 8 + 1), device=rows.device).view(2, -1) * 37 % 256
    operands = _ints([4, 1], rows), allowed.to(torch.uint8)
    actual = rows.clone()
    expected = rows.clone()
    mask(actual, *operands)
    logits.mask(expected, *operands)
    return _is_close(actual, expected)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=1e-5, atol=1e-5)

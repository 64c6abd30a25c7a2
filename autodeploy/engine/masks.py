"""Bans the tokens that guides do not allow next. On a GPU the host works these out while the step runs."""

import os

import numpy
import torch
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.engine.completion import Completion
from autodeploy.engine.request import Request
from autodeploy.errors import RequestError

_ROWS_AT_ONCE = 32  # A mask is spread out to the size of its logits.


class Masker:
    def __init__(self, program: Program) -> None:
        self.program = program
        # One call does a whole step, since each call has to win the GIL back. On a CPU the kernels have the cores.
        self._pool = LLExecutor(1 if program.device.type == "cpu" else min(8, os.cpu_count() or 1))
        bits = torch.arange(256).unsqueeze(1) >> torch.arange(8) & 1
        self._biases = program.upload(torch.where(bits > 0, 0.0, -torch.inf).float())  # For each byte of a mask.

    def __call__(self, logits: Tensor, rows: dict[int, Completion]) -> dict[Request, RequestError]:
        """Edits these rows in place, and returns the requests whose guide has failed."""
        guides = [(completion.request, completion.guide) for completion in rows.values() if completion.guide]
        vocabulary, failures = guides[0][1].grammar.vocabulary, dict[Request, RequestError]()
        words = numpy.empty((len(rows), -(-vocabulary.tokens.vocab_size // 32)), numpy.int32)
        fill_next_token_bitmask_par(self._pool, [(guide.matcher, at) for at, (_, guide) in enumerate(guides)], words)
        masks = words.view(numpy.uint8)
        for at, (request, guide) in enumerate(guides):
            if guide.matcher.is_error() and request not in failures:
                try:
                    guide.recover()
                    fill_next_token_bitmask(guide.matcher, words, at)
                except RequestError as error:
                    failures[request] = error
            is_complete = masks[at, vocabulary.end // 8] >> vocabulary.end % 8 & 1
            _set(masks[at], vocabulary.end, False)
            for token in request.end_ids | request.stop_ids if is_complete else ():
                _set(masks[at], token, True)
            for token in () if is_complete else request.end_ids:
                if not vocabulary.tokens.is_special_token(token):  # As text, it may fit in the middle of an answer.
                    _set(masks[at], token, False)
        index, on_device = map(self.program.upload, (torch.tensor(list(rows)), torch.from_numpy(masks)))
        for some, mask in zip(index.split(_ROWS_AT_ONCE), on_device.split(_ROWS_AT_ONCE), strict=True):
            bias = self._biases.index_select(0, mask.flatten().int()).view(len(some), -1)
            logits.index_add_(0, some, bias[:, : logits.shape[1]])
        return failures


def _set(mask: NDArray[numpy.uint8], token: int, is_allowed: bool) -> None:
    byte, bit = divmod(int(token), 8)
    mask[byte] = int(mask[byte]) & ~(1 << bit) | is_allowed << bit

"""Bans the tokens that guides do not allow next. On a GPU the host works these out while the step runs."""

import os
from array import array
from collections import defaultdict

import numpy
import torch
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.engine.completion import Completion
from autodeploy.engine.grammar import Vocabulary
from autodeploy.engine.request import Request
from autodeploy.errors import RequestError


class Masker:
    def __init__(self, program: Program) -> None:
        self.program = program
        # One call does a whole step, since each call has to win the GIL back. On a CPU the kernels have the cores.
        self._pool = LLExecutor(1 if program.device.type == "cpu" else min(8, os.cpu_count() or 1))
        self._words = numpy.empty(0, numpy.int32)  # Kept, since fresh megabytes cost a page fault for every mask.

    def __call__(self, logits: Tensor, rows: dict[int, Completion]) -> dict[Completion, Exception]:
        """Edits these rows in place, and returns the completions whose guide has failed."""
        guides = [(completion, completion.guide) for completion in rows.values() if completion.guide]
        vocabulary, failures = guides[0][1].grammar.vocabulary, dict[Completion, Exception]()
        width = -(-vocabulary.tokens.vocab_size // 32)
        if len(self._words) < len(rows) * width:
            self._words = numpy.empty(len(rows) * width, numpy.int32)
        words = self._words[: len(rows) * width].reshape(len(rows), width)
        fill_next_token_bitmask_par(self._pool, [(guide.matcher, at) for at, (_, guide) in enumerate(guides)], words)
        for at, (completion, guide) in enumerate(guides):
            if guide.matcher.is_error() and all(other.request is not completion.request for other in failures):
                try:
                    guide.recover()
                    fill_next_token_bitmask(guide.matcher, words, at)
                except RequestError as error:
                    failures[completion] = error
        masks = words.view(numpy.uint8)
        _place_ends(masks, [completion.request for completion, _ in guides], vocabulary)
        program = self.program
        index, allowed = program.upload_table(array("i", rows), 1).view(-1), program.upload(torch.from_numpy(masks))
        program.logit_kernels.mask(logits, index, allowed)
        return failures


def _place_ends(masks: NDArray[numpy.uint8], requests: list[Request], vocabulary: Vocabulary) -> None:
    """Allows a request's own end tokens where its answer is complete, in place of the grammar's, and nowhere else."""
    is_complete = masks[:, vocabulary.end // 8] >> vocabulary.end % 8 & 1
    _set(masks, slice(None), vocabulary.end, False)
    by_ends = defaultdict(list)
    for at, (request, complete) in enumerate(zip(requests, is_complete.tolist(), strict=True)):
        by_ends[request.end_ids | request.stop_ids if complete else request.end_ids, complete].append(at)
    for (tokens, complete), rows in by_ends.items():
        for token in tokens:
            if complete or not vocabulary.tokens.is_special_token(token):  # As text, it may fit inside an answer.
                _set(masks, rows, token, bool(complete))


def _set(masks: NDArray[numpy.uint8], rows: list[int] | slice, token: int, is_allowed: bool) -> None:
    byte, bit = divmod(int(token), 8)
    masks[rows, byte] = masks[rows, byte] & (0xFF ^ 1 << bit) | is_allowed << bit

"""The logprobs that a step's requests ask for: computed together on the device, and read together on the host."""

from array import array
from itertools import chain, islice

import numpy
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.core.outputs import Logprob, TokenLogprobs, logprobs_from
from autodeploy.ops.logits import FEW_TOP

# A row of logits, a token to score, how many of the likeliest tokens to add, and the list that the answer is to join.
# The token -1 - i is the i-th that the step draws.
Question = tuple[int, int, int, list[TokenLogprobs]]


class Scores:
    """Answers questions about one tensor of logits. It does not wait for the device."""

    def __init__(self, program: Program, logits: Tensor, sampled: Tensor, questions: list[Question]) -> None:
        rows, self._tokens, self._tops, self._receivers = zip(*questions, strict=True)
        table = program.upload_table(array("i", list(chain.from_iterable(zip(rows, self._tokens, strict=True)))), 2)
        self._result = program.download(program.logit_kernels.score(logits, table, sampled, max(self._tops)))

    @classmethod
    def grouped(cls, program: Program, logits: Tensor, sampled: Tensor, questions: list[Question]) -> list["Scores"]:
        """A request for thousands of the likeliest tokens must not make the other rows pay for as many."""
        few = [question for question in questions if question[2] <= FEW_TOP]
        groups = {FEW_TOP: few} if few else {}
        for question in questions if len(few) < len(questions) else ():
            if question[2] > FEW_TOP:
                groups.setdefault(question[2], []).append(question)
        return [cls(program, logits, sampled, group) for group in groups.values()]

    def deliver(self, sampled: list[int]) -> None:
        result = self._result.numpy()
        most = max(self._tops)
        ids = result[:, 2 + most :].astype(numpy.int32).tolist()
        best = iter(logprobs_from(result[:, 2 : 2 + most].ravel().tolist(), list(range(1, most + 1)) * len(ids)))
        columns = self._tokens, self._tops, self._receivers, ids, result[:, 0].tolist(), result[:, 1].tolist()
        for token, top, receiver, own_ids, logprob, rank in zip(*columns, strict=True):
            scores = dict(zip(own_ids, best))  # noqa: B905 (it takes this row's share of `best`)
            if top < most:
                scores = dict(islice(scores.items(), top))
            if token < 0:
                token = sampled[-1 - token]
            if token not in scores:
                scores[token] = Logprob(logprob, int(rank))
            receiver.append(scores)

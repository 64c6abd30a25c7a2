"""The logprobs that a step's requests ask for: computed together on the device, and read together on the host."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.ops.logits import FEW_TOP
from autodeploy.outputs import Logprob, TokenLogprobs, logprobs_from


@dataclass
class _Group:
    """Rows that share a launch."""

    table: "array[int]" = field(default_factory=lambda: array("i"))  # As `ops.logits.score` takes it.
    tops: list[int] = field(default_factory=list)
    receivers: list[list[TokenLogprobs]] = field(default_factory=list)
    result: Tensor | None = None

    def read(self, sampled: list[int]) -> Iterator[TokenLogprobs]:
        assert self.result is not None
        result, most = self.result.numpy(), max(self.tops)
        ids = result[:, 2 + most :].astype(numpy.int32).tolist()
        best = logprobs_from(result[:, 2 : 2 + most].ravel().tolist(), list(range(1, most + 1)) * len(ids))
        rows = zip(self.table[1::2], self.tops, ids, result[:, :2].tolist(), strict=True)
        for index, (token, top, own_ids, (logprob, rank)) in enumerate(rows):
            scores = dict(zip(own_ids, best[index * most : index * most + top]))  # noqa: B905
            if token < 0:
                token = sampled[-1 - token]
            if token not in scores:
                scores[token] = Logprob(logprob, int(rank))
            yield scores


class Scores:
    """For rows of one tensor of logits: the logprob and rank of a given token, and the `top` likeliest tokens."""

    def __init__(self) -> None:
        # A request for thousands of the likeliest tokens must not make the other rows pay for as many.
        self._groups: dict[int, _Group] = defaultdict(_Group)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def ask(self, row: int, token: int, top: int, receiver: list[TokenLogprobs]) -> None:
        """The token -1 - i is the i-th that this step draws. `deliver` appends the answer to `receiver`."""
        group = self._groups[top if top > FEW_TOP else FEW_TOP]
        group.table.append(row)
        group.table.append(token)
        group.tops.append(top)
        group.receivers.append(receiver)

    def compute(self, program: Program, logits: Tensor, sampled: Tensor) -> None:
        for group in self._groups.values():
            table = program.upload_table(group.table, 2)
            group.result = program.download(program.logit_kernels.score(logits, table, sampled, max(group.tops)))

    def deliver(self, sampled: list[int]) -> None:
        for group in self._groups.values():
            for receiver, scores in zip(group.receivers, group.read(sampled), strict=True):
                receiver.append(scores)

"""Keeps experts quantized where a checkpoint holds each alone and the model has one weight for all."""

from dataclasses import replace

from autodeploy.coded import Coded
from autodeploy.factories.stored import Quantized, Stored


def stacked(parts: list[list[Stored]]) -> Quantized | None:
    """`parts` is [projection][expert]. An expert's projections follow each other along its outputs.

    None unless all have one kind and group their inputs alike, since a stack has one list of groups.
    """
    experts = [[entry.quantized for entry in own if entry.quantized] for own in zip(*parts, strict=True)]
    matrices = [x for own in experts for x in own]
    if len(matrices) < len(parts) * len(experts) or len({x.kind for x in matrices}) > 1:
        return None
    if any(x.is_reordered for x in matrices):
        groups = matrices[0].read().groups
        if not all(x.read().groups.equal(groups) for x in matrices[1:]):
            return None

    def read() -> Coded:
        return Coded.joined([_as_stack(Coded.joined([x.read() for x in own])) for own in experts], dim=0)

    return Quantized(matrices[0].kind, read)


def _as_stack(matrix: Coded) -> Coded:
    zeros = None if matrix.zeros is None else matrix.zeros[None]
    return replace(matrix, codes=matrix.codes[None], scales=matrix.scales[None], zeros=zeros)

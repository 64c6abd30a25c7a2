"""The results of classifying, scoring and reranking."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from autodeploy.errors import RequestError
from autodeploy.llmapi.result import RequestOutput

if TYPE_CHECKING:
    from torch import Tensor

_OUTSIDE = "O"  # The label of a token that belongs to no entity.


@dataclass(frozen=True)
class RankedDocument:
    """One document of a ranking."""

    index: int  # Its place among the documents that were given.
    score: float
    document: str


@dataclass(frozen=True)
class Classification:
    """The class of a text."""

    label: str  # The most probable.
    probs: list[float]  # In the order of `LLM.labels`.


@dataclass(frozen=True)
class Entity:
    """A run of tokens with one tag, such as a name. It is `text[start:end]` of the input."""

    label: str  # Without its "B-" or "I-".
    score: float  # The mean probability of its tokens' labels.
    text: str
    start: int
    end: int


@dataclass(frozen=True)
class TokenClassification:
    """The classes of a text's tokens. Special tokens count too, and their offsets are (0, 0)."""

    labels: list[str]
    probs: list[list[float]]  # [token][label]
    offsets: list[tuple[int, int]] | None  # None for token ids, and with a tokenizer that gives no offsets.
    entities: list[Entity] | None  # None without offsets.


class ScoringOutput(RequestOutput):
    """The handle of a request that scores a pair or classifies a text. Its results can be read once it has finished."""

    labels: list[str]
    offsets: list[tuple[int, int]] | None = None

    @property
    def scores(self) -> Tensor:
        """A value for each label. A classifier of tokens has a row of them for each token."""
        if self.embedding is None:
            raise RequestError("The request has no scores, because it has not finished or was aborted.")
        return self.embedding

    @property
    def classification(self) -> Classification | TokenClassification:
        """The scores with their labels."""
        scores = self.scores
        if scores.ndim == 1:
            return Classification(self.labels[int(scores.argmax())], scores.tolist())
        labels = [self.labels[index] for index in scores.argmax(-1).tolist()]
        entities = None
        if self.prompt is not None and self.offsets is not None:
            entities = list(_entities(self.prompt, labels, scores.amax(-1).tolist(), self.offsets))
        return TokenClassification(labels, scores.tolist(), self.offsets, entities)


def rank(documents: list[str], scores: list[float], top_n: int | None) -> list[RankedDocument]:
    """Returns the best documents, with the best first. Those with equal scores keep their order."""
    ranking = map(RankedDocument, range(len(scores)), scores, documents)
    return sorted(ranking, key=lambda ranked: -ranked.score)[:top_n]


def _entities(text: str, labels: list[str], scores: list[float], offsets: list[tuple[int, int]]) -> Iterator[Entity]:
    """Joins neighbours with the same tag, up to the next "B-", as transformers' aggregation "simple" does."""
    runs: list[tuple[str, list[int]]] = []
    for position, (label, (start, end)) in enumerate(zip(labels, offsets, strict=True)):
        if start == end == 0:
            continue
        tag = label[2:] if label.startswith(("B-", "I-")) else label
        if not runs or runs[-1][0] != tag or label.startswith("B-"):
            runs.append((tag, []))
        runs[-1][1].append(position)
    for tag, positions in runs:
        if tag != _OUTSIDE:
            start = offsets[positions[0]][0]
            end = offsets[positions[-1]][1]
            yield Entity(tag, fmean(scores[position] for position in positions), text[start:end], start, end)

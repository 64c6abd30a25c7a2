"""The options of requests that classify a text or score a pair, and what they need of the tokenizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from autodeploy.errors import InvalidRequestError, OptionError, suggestion
from autodeploy.inputs.embedding import length_limit
from autodeploy.inputs.length_guard import part_beyond
from autodeploy.inputs.pairs import PairLimits

if TYPE_CHECKING:
    from autodeploy.ops.pooling import Pooling


@dataclass
class ClassifyParams:
    """The options of a request that classifies a text.

    Attributes:
        use_activation: Whether the model's activation is applied. Without it, the results are logits.
        truncate: Whether to cut an input that is too long, and not reject it.
        truncate_prompt_tokens: Cuts an input that has more tokens than this. -1 is the same as `truncate`.
    """

    use_activation: bool = True
    truncate: bool = False
    truncate_prompt_tokens: int | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> Self:
        """Checks a caller's keywords."""
        known = [field.name for field in fields(cls)]
        for name in options.keys() - known:
            raise OptionError(f"Unknown option {name!r}.{suggestion(name, known)} There are: {', '.join(known)}.")
        return cls(**options)

    def __post_init__(self) -> None:
        self._check_types(bool, "use_activation", "truncate")

    def _check_types(self, kind: type, *names: str, may_be_none: bool = False) -> None:
        for name in names:
            value = getattr(self, name)
            if type(value) is not kind and not (may_be_none and value is None):
                raise InvalidRequestError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")


@dataclass
class ScoreParams(ClassifyParams):
    """The options of a request that scores a query and a document.

    Attributes:
        instruction: What the model is to look for, in place of the checkpoint's default prompt.
        prompt_name: Which of the checkpoint's prompts is the instruction.
        max_tokens_per_query: Drops the end of a query that has more tokens than this.
        max_tokens_per_doc: Drops the end of a document that has more tokens than this.
    """

    instruction: str | None = None
    prompt_name: str | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_types(str, "instruction", "prompt_name", may_be_none=True)
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            count = getattr(self, name)
            if count is not None and not (type(count) is int and count > 0):
                raise InvalidRequestError(f"{name} must be at least 1, not {count!r}.")
        if self.instruction is not None and self.prompt_name is not None:
            raise InvalidRequestError("Give either instruction or prompt_name, not both.")

    def instruction_for(self, pooling: Pooling) -> str:
        """Returns the instruction, which is empty if neither the request nor the checkpoint has one."""
        if self.instruction is not None:
            return self.instruction
        if self.prompt_name is not None and self.prompt_name not in pooling.prompts:
            hint = suggestion(self.prompt_name, pooling.prompts)
            raise InvalidRequestError(f"This model has no prompt named {self.prompt_name!r}.{hint}")
        return pooling.prompts.get(self.prompt_name or pooling.default_prompt or "", "")

    def limits(self, model_limit: int) -> PairLimits:
        """Returns how long a pair may be, for a model that takes so many tokens."""
        max_tokens, truncate = length_limit(model_limit, self.truncate, self.truncate_prompt_tokens)
        return PairLimits(max_tokens, truncate, self.max_tokens_per_query, self.max_tokens_per_doc)


def check_one_label(labels: Sequence[str]) -> None:
    """Raises `InvalidRequestError` for a model that gives a pair more than one score."""
    if len(labels) > 1:
        raise InvalidRequestError(
            f"This model has {len(labels)} labels, so a pair has no single score. Use a reranker, which has one."
        )


def as_texts(texts: Any) -> list[Any]:
    """Returns a list, given one text or several."""
    if isinstance(texts, str | bytes | Mapping) or not hasattr(texts, "__iter__"):
        return [texts]
    return list(texts)


def make_pairs(queries: Sequence[Any], documents: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Pairs one query with each document, or as many queries with one document each."""
    if len(queries) == 1:
        return [(queries[0], document) for document in documents]
    if len(queries) != len(documents):
        raise InvalidRequestError(
            f"There are {len(queries)} queries for {len(documents)} documents. Give one for all, or one for each."
        )
    return list(zip(queries, documents, strict=True))


def token_offsets(tokenizer: Any, text: str, num_tokens: int) -> list[tuple[int, int]] | None:
    """Returns where each token of a text lies in it, once it is cut to so many. Special tokens get (0, 0)."""
    if not getattr(tokenizer, "is_fast", False):
        return None
    start = part_beyond(num_tokens, text, lambda part: tokenizer.encode(part, verbose=False)) or text
    encoded = tokenizer(start, return_offsets_mapping=True, return_special_tokens_mask=True, verbose=False)
    offsets = encoded["offset_mapping"]
    if len(offsets) > num_tokens:
        num_closing = encoded["special_tokens_mask"][::-1].index(0)
        del offsets[max(0, num_tokens - num_closing) : len(offsets) - num_closing]
    return offsets

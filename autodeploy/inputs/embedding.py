"""Turns a text that is to be embedded, and its options, into token ids and their pooling."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import InvalidRequestError, PromptTooLongError, suggestion
from autodeploy.inputs.length_guard import part_beyond
from autodeploy.inputs.processor import ADInputProcessor

if TYPE_CHECKING:
    from autodeploy.ops.pooling import Pooling, PoolingState


@dataclass
class EmbeddingParams:
    """The options of one embedding request. A field that is None takes the checkpoint's own setting.

    Attributes:
        pooling: How the tokens' vectors become one, such as "mean" or "lasttoken".
        normalize: Whether to scale the vector to length 1.
        dimensions: How many of its first values to keep.
        prompt_name: Which of the checkpoint's prompts to put before the text.
        truncate: Whether to drop the end of a text that is too long, and not reject it.
        truncate_prompt_tokens: Drops the end of a text that has more tokens than this. -1 is the same as `truncate`.
    """

    pooling: str | None = None
    normalize: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = None

    def applied_to(self, pooling: Pooling | None, hidden_size: int) -> Pooling:
        """Returns the checkpoint's pooling as these options change it.

        Args:
            pooling: The checkpoint's own, if it has one.
            hidden_size: The width of the model's hidden states.

        Raises:
            InvalidRequestError: If an option is not valid for this model.
        """
        from autodeploy.ops.pooling import MODES, Pooling  # It imports PyTorch.

        pooling = pooling or Pooling()
        if pooling.head:
            raise InvalidRequestError(
                'This model classifies or scores texts. It embeds with model_factory="SentenceTransformer".'
            )
        for name, kind in {"normalize": bool, "truncate": bool, "prompt_name": str}.items():
            value = getattr(self, name)
            if not isinstance(value, kind | None):
                raise InvalidRequestError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")
        if self.pooling is not None:
            if self.pooling not in MODES:
                raise InvalidRequestError(f"pooling must be one of {', '.join(MODES)}, not {self.pooling!r}.")
            if pooling.layers and len(pooling.modes) > 1:
                raise InvalidRequestError("This model's dense layers need its own pooling. Leave pooling unset.")
            pooling = replace(pooling, modes=(self.pooling,))
        width = pooling.width(hidden_size)
        if self.dimensions is not None and not (type(self.dimensions) is int and 0 < self.dimensions <= width):
            raise InvalidRequestError(f"dimensions must be from 1 to {width}, not {self.dimensions!r}.")
        if self.prompt_name is not None and self.prompt_name not in pooling.prompts:
            hint = suggestion(str(self.prompt_name), pooling.prompts)
            raise InvalidRequestError(f"This model has no prompt named {self.prompt_name!r}.{hint}")
        return replace(
            pooling,
            normalize=pooling.normalize if self.normalize is None else self.normalize,
            dimensions=self.dimensions or pooling.dimensions,
            default_prompt=self.prompt_name or pooling.default_prompt,
        )

    def length_limit(self, model_limit: int) -> tuple[int, bool]:
        """Returns the most tokens of a text, and whether a longer one is truncated.

        Args:
            model_limit: The most tokens that the model takes.
        """
        return length_limit(model_limit, self.truncate, self.truncate_prompt_tokens)


def length_limit(model_limit: int, truncate: bool, truncate_prompt_tokens: int | None) -> tuple[int, bool]:
    """Returns the most tokens of an input under a request's options, and whether a longer one is truncated."""
    if truncate_prompt_tokens is None:
        return model_limit, truncate
    if type(truncate_prompt_tokens) is not int or not (truncate_prompt_tokens > 0 or truncate_prompt_tokens == -1):
        raise InvalidRequestError(f"truncate_prompt_tokens must be -1 or at least 1, not {truncate_prompt_tokens!r}.")
    if truncate_prompt_tokens == -1:
        return model_limit, True
    return min(model_limit, truncate_prompt_tokens), True


def tokens_and_pool(
    text: Any, tokenizer: Any, pooling: Pooling, limit: int, truncate: bool
) -> tuple[list[int], PoolingState]:
    """Tokenizes one input of an embedding request.

    Args:
        text: A text, which gets the pooling's prompt before it, or token ids, which are taken as they are.
        tokenizer: The model's tokenizer.
        pooling: The result of `EmbeddingParams.applied_to`.
        limit: The largest number of tokens.
        truncate: Whether to drop the end of a longer input.

    Returns:
        The token ids, and which of them are pooled and how.

    Raises:
        InvalidRequestError: If the input has another type.
        PromptTooLongError: If it is too long, and `truncate` is not set.
    """
    from autodeploy.ops.pooling import PoolingState

    if not isinstance(text, str | list | tuple):
        raise InvalidRequestError(f"An input must be a text or its token ids, not {type(text).__name__}.")

    def encode(piece: Any) -> list[int]:
        if pooling.lower_case and isinstance(piece, str):
            piece = piece.lower()
        token_ids, _ = ADInputProcessor(tokenizer)(piece, SamplingParams())
        return token_ids

    prompt = ""
    long_start = None
    if isinstance(text, str):
        prompt = pooling.prompts.get(pooling.default_prompt or "", "")
        text = prompt + text
        long_start = part_beyond(limit, text, encode)
    token_ids = encode(long_start or text)

    is_too_long = len(token_ids) > limit
    num_closing = 0
    if isinstance(text, str) and (prompt or is_too_long):
        num_closing = _num_closing_tokens(tokenizer)
    if is_too_long:
        if not truncate:
            count = f"over {len(token_ids)}" if long_start else len(token_ids)
            raise PromptTooLongError(
                f"The text has {count} tokens, and max_seq_len leaves room for {limit}."
                " Shorten it, or set truncate to drop its end."
            )
        del token_ids[max(0, limit - num_closing) : len(token_ids) - num_closing]

    first_pooled = 0
    if prompt and not pooling.include_prompt:
        first_pooled = min(len(encode(prompt)) - num_closing, len(token_ids) - 1)
    return token_ids, PoolingState(pooling.modes, first_pooled, len(token_ids))


def _num_closing_tokens(tokenizer: Any) -> int:
    """Returns how many special tokens the tokenizer puts after every text."""
    is_special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    return is_special[::-1].index(0)

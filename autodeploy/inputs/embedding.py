"""From a text that is to be embedded, with its options, to token ids and their pooling."""

from dataclasses import dataclass, replace
from typing import Any

from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import InvalidRequestError, suggestion
from autodeploy.inputs.length_guard import part_beyond
from autodeploy.inputs.processor import ADInputProcessor
from autodeploy.ops.pooling import MODES, Pooling, PoolingState


@dataclass
class EmbeddingParams:
    """None leaves it to the checkpoint."""

    pooling: str | None = None
    normalize: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False

    def applied_to(self, pooling: Pooling, hidden_size: int) -> Pooling:
        for name, kind in {"normalize": bool, "truncate": bool, "prompt_name": str}.items():
            if not isinstance(value := getattr(self, name), kind | None):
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


def tokens_and_pool(
    text: Any, tokenizer: Any, pooling: Pooling, limit: int, truncate: bool
) -> tuple[list[int], PoolingState]:
    """Token ids are taken as they are, with no prompt."""
    if not isinstance(text, str | list | tuple):
        raise InvalidRequestError(f"Only a text or its token ids can be embedded, not {type(text).__name__}.")

    def encode(piece: Any) -> list[int]:
        piece = piece.lower() if pooling.lower_case and isinstance(piece, str) else piece
        return ADInputProcessor(tokenizer)(piece, SamplingParams())[0]

    prompt = pooling.prompts.get(pooling.default_prompt or "", "") if isinstance(text, str) else ""
    start = part_beyond(limit, prompt + text, encode) if isinstance(text, str) else None
    token_ids = encode(start or (f"{prompt}{text}" if prompt else text))
    first = 0
    closing = _num_closing(tokenizer) if isinstance(text, str) and (prompt or len(token_ids) > limit) else 0
    if len(token_ids) > limit:
        if not truncate:
            raise InvalidRequestError(
                f"The text has {'over ' * bool(start)}{len(token_ids)} tokens, and max_seq_len leaves room for {limit}."
                " Shorten it, or set truncate to drop its end."
            )
        del token_ids[max(0, limit - closing) : len(token_ids) - closing]
    if prompt and not pooling.include_prompt:
        first = min(len(encode(prompt)) - closing, len(token_ids) - 1)
    return token_ids, PoolingState(pooling.modes, first, len(token_ids))


def _num_closing(tokenizer: Any) -> int:
    """Of the tokens that it puts after every text."""
    return tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"][::-1].index(0)

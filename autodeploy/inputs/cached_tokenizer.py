"""Stands in for a transformers tokenizer, whose import takes longer than all the rest of a start from a snapshot."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer

from autodeploy.inputs.template_renderer import RenderingRules, TemplateRenderer

# The attributes with plain values that the engine and the server read.
PLAIN_ATTRIBUTES = (
    "all_special_ids",
    "all_special_tokens",
    "bos_token",
    "chat_template",
    "clean_up_tokenization_spaces",
    "eos_token",
    "eos_token_id",
    "is_fast",
    "pad_token",
    "response_schema",
    "response_template",
    "special_tokens_map",
)


@dataclass(frozen=True)
class TokenizerFacts:
    """What a transformers tokenizer adds to its `tokenizers.Tokenizer`."""

    attributes: dict[str, Any]  # Those of `PLAIN_ATTRIBUTES` that it has.
    splits_special_tokens: bool
    rendering: RenderingRules | None  # None if only transformers can render its chat templates.


class _NeedsOriginalError(Exception):
    """The call is one that only the tokenizer of transformers can answer."""


class _PlainTokenizer:
    """The usual calls of a transformers tokenizer."""

    def __init__(self, backend: Tokenizer, facts: TokenizerFacts) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = facts.splits_special_tokens
        vars(self).update(facts.attributes)
        self.backend_tokenizer = backend
        self._attributes = facts.attributes
        self._renderer = None
        if facts.rendering:
            self._renderer = TemplateRenderer(facts.rendering, facts.attributes["special_tokens_map"])

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        return self.backend_tokenizer.get_added_tokens_decoder()

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: token_id for token_id, token in sorted(self.added_tokens_decoder.items())}

    def encode(
        self, text: Any, *more: Any, add_special_tokens: bool = True, verbose: bool = True, **options: Any
    ) -> list[int]:
        if more or options or not isinstance(text, str):
            raise _NeedsOriginalError
        # Unlike `encode`, this releases the GIL.
        return self.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> str:
        cleans_up = options.pop("clean_up_tokenization_spaces", None)
        if cleans_up is None:
            cleans_up = self._attributes["clean_up_tokenization_spaces"]
        if cleans_up or options or not _are_ids(token_ids):
            raise _NeedsOriginalError
        return self.backend_tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if isinstance(ids, int):
            return self.backend_tokenizer.id_to_token(ids)
        if skip_special_tokens or not _are_ids(ids):
            raise _NeedsOriginalError
        return [self.backend_tokenizer.id_to_token(token_id) for token_id in ids]

    def apply_chat_template(self, conversation: Any, *more: Any, tokenize: bool = True, **options: Any) -> str:
        if tokenize or more or not self._renderer:
            raise _NeedsOriginalError
        template = options.pop("chat_template", None) or self._attributes["chat_template"]
        text = self._renderer.render(template, conversation, options)
        if text is None:
            raise _NeedsOriginalError
        return text


def _are_ids(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int for value in values)


class CachedTokenizer:
    """Answers the usual calls itself. Any other use loads the original tokenizer, which then answers all of them.

    Args:
        backend: The original's `backend_tokenizer`.
        facts: What `tokenizer_facts` has found out about the original.
        load_original: Loads it.
    """

    def __init__(self, backend: Tokenizer, facts: TokenizerFacts, load_original: Callable[[], Any]) -> None:
        vars(self).update(_current=_PlainTokenizer(backend, facts), _load=load_original, _lock=threading.Lock())

    def _original(self) -> Any:
        with self._lock:
            if isinstance(self._current, _PlainTokenizer):
                vars(self)["_current"] = self._load()
        return self._current

    def __getattr__(self, name: str) -> Any:
        current = self._current
        if not isinstance(current, _PlainTokenizer) or name in PLAIN_ATTRIBUTES:
            return getattr(current, name)
        if name.startswith("_") or not hasattr(current, name):
            return getattr(self._original(), name)
        member = getattr(current, name)
        if not callable(member):
            return member

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return member(*args, **kwargs)
            except _NeedsOriginalError:
                pass
            return getattr(self._original(), name)(*args, **kwargs)

        return call

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original(), name, value)

    def __len__(self) -> int:
        return len(self._current)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._original()(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self._original())

    def __copy__(self) -> Any:
        return copy.copy(self._original())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self._original(),)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `isinstance`.
        return type(self._original())

"""Turns a query and a document into the tokens of one input, for a reranker."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from autodeploy.errors import InvalidRequestError, PromptTooLongError, describe
from autodeploy.inputs.chat import Chat, text_part
from autodeploy.inputs.length_guard import part_beyond
from autodeploy.inputs.special_tokens import BREAK, Escaper, special_tokens

if TYPE_CHECKING:
    from autodeploy.ops.pooling import Pooling

_PROBES = ("\0query", "\0document")  # Where a template prints a list of parts, the first character is escaped.
_RECENT_QUERIES = 8  # So a query is tokenized once for all its documents.


@dataclass(frozen=True)
class PairLimits:
    """How long a pair may be."""

    max_tokens: int
    truncate: bool  # Whether a longer pair is cut, and not rejected.
    max_query_tokens: int | None = None  # Each text is cut to its own limit first, whatever `truncate` says.
    max_document_tokens: int | None = None


class _Text(NamedTuple):
    text: str
    token_ids: list[int]


class PairEncoder:
    """Tokenizes pairs as sentence-transformers does, except that a typed special token is text. Threads may share it.

    Args:
        tokenizer: The model's tokenizer.
        pooling: The model's settings for pairs.
        max_tokens: The most tokens that the model takes.
        allow_special_tokens: Whether a special token that is typed in a text acts as that token.

    Raises:
        InvalidRequestError: If the model needs a chat template for pairs, and has none that shows both texts.
    """

    def __init__(self, tokenizer: Any, pooling: Pooling, max_tokens: int, allow_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        assert pooling.head
        self._head = pooling.head
        self._lower_case = pooling.lower_case
        self._max_tokens = max_tokens
        self._takes_parts = False
        probe = self._probe_template()
        self._uses_template = bool(probe)
        guarded: set[str] = set()
        if not allow_special_tokens:
            in_template = {token for token in tokenizer.get_added_vocab() if token in probe and _is_markup(token)}
            guarded = in_template | special_tokens(tokenizer)
        self._escaper = Escaper(tokenizer, frozenset(), frozenset(guarded), frozenset())
        self._guarded_ids = set(tokenizer.convert_tokens_to_ids(list(guarded))) - {tokenizer.unk_token_id}
        self._read_query = lru_cache(_RECENT_QUERIES)(self._read)

    def encode(
        self, query: str, document: str, instruction: str, limits: PairLimits
    ) -> tuple[list[int], list[int] | None]:
        """Returns a pair's token ids, and their types if the tokenizer gives any.

        The instruction is the chat's system message. Without a chat template, it goes before the query.

        Raises:
            InvalidRequestError: If a text is no string that a tokenizer takes.
            PromptTooLongError: If the pair is too long, and may not or cannot be cut to fit.
        """
        for name, text in (("query", query), ("document", document)):
            if not isinstance(text, str):
                raise InvalidRequestError(f"The {name} must be a string, not {type(text).__name__}.")
        first = self._read_query(query, "" if self._uses_template else instruction)
        second = self._read(document)
        query_ids = first.token_ids[: limits.max_query_tokens]
        document_ids = second.token_ids[: limits.max_document_tokens]
        num_tokens = len(query_ids) + len(document_ids)
        room = min(num_tokens, limits.max_tokens)
        if num_tokens > room and not limits.truncate:
            raise _too_long(num_tokens, limits)
        while True:
            kept = _longest_first(query_ids, document_ids, room)
            if self._uses_template:
                token_ids = self._encode_chat(instruction, *map(self._text_of, (first, second), kept))
                token_types = None
            else:
                token_ids, token_types = self._join(*kept)
            excess = len(token_ids) - limits.max_tokens
            if excess <= 0:
                return token_ids, token_types
            room -= excess
            if not limits.truncate or room < 2:
                raise _too_long(len(token_ids), limits)

    def _read(self, text: str, prefix: str = "") -> _Text:
        """Tokenizes a text. Of a huge one, that is only a start with more tokens than the model takes."""
        text = self._prepared(prefix + text)
        text = part_beyond(self._max_tokens, text, self._tokenize) or text
        token_ids = self._tokenize(text)
        if not self._guarded_ids.isdisjoint(token_ids):
            (escaped,) = self._escape(text)
            token_ids = self._escaper.encode(escaped)
        return _Text(text, token_ids)

    def _prepared(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"A text has a lone surrogate at character {error.start}.") from None
        return text.lower() if self._lower_case else text

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _escape(self, *texts: str) -> list[str]:
        chat = self._escaper.escape(Chat([{"role": "user", "content": text} for text in texts]))
        return [message["content"] for message in chat.messages]

    def _join(self, query: list[int], document: list[int]) -> tuple[list[int], list[int] | None]:
        """Puts the tokenizer's special tokens around two texts."""
        example, first, second = self._example_pair

        def fill(values: list[int], for_query: list[int], for_document: list[int]) -> list[int]:
            between = values[first.stop : second.start]
            return values[: first.start] + for_query + between + for_document + values[second.stop :]

        token_ids = fill(example["input_ids"], query, document)
        types = example.get("token_type_ids")
        if not types:
            return token_ids, None
        return token_ids, fill(types, [types[first.start]] * len(query), [types[second.start]] * len(document))

    @cached_property
    def _example_pair(self) -> tuple[dict[str, list[int]], range, range]:
        """What the tokenizer makes of a short pair, and where its two texts lie in that."""
        example = dict(self._tokenizer("a", "a", return_special_tokens_mask=True))
        positions = [index for index, is_special in enumerate(example["special_tokens_mask"]) if not is_special]
        length = len(self._tokenize("a"))
        return example, range(positions[0], positions[0] + length), range(positions[length], positions[-1] + 1)

    def _text_of(self, whole: _Text, kept: list[int]) -> str:
        """Returns the start of a text that these of its tokens stand for."""
        if len(kept) == len(whole.token_ids):
            return whole.text
        return self._tokenizer.decode(kept, clean_up_tokenization_spaces=False).rstrip("\ufffd")

    def _encode_chat(self, instruction: str, query: str, document: str) -> list[int]:
        texts = self._escape(self._prepared(instruction), query, document)
        try:
            text = self._render(*texts)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(f"The chat template rejects this pair ({describe(error)}).") from error
        if instruction and not self._shows_instruction:
            raise InvalidRequestError("The chat template leaves out the instruction. Put it in the query.")
        if self._escaper.has_typed_tokens(text):
            return self._escaper.encode(text)
        return self._tokenize(text.replace(BREAK, ""))

    def _render(self, instruction: str, query: str, document: str) -> str:
        texts = {"system": instruction} if instruction else {}
        texts |= {"query": query, "document": document}
        messages = [
            {"role": role, "content": [text_part(text)] if self._takes_parts else text} for role, text in texts.items()
        ]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **self._head.chat_template_kwargs)

    @cached_property
    def _shows_instruction(self) -> bool:
        return "\0instruction" in self._render("\0instruction", *_PROBES)

    def _probe_template(self) -> str:
        """Learns which form of content the chat template takes. Returns a rendered pair, or "" if it is not used."""
        uses_template = self._head.uses_chat_template
        if uses_template is False:
            return ""
        for takes_parts in (False, True):
            self._takes_parts = takes_parts
            try:
                text = self._render("", *_PROBES)
            except Exception:
                continue
            if all(probe in text for probe in _PROBES):
                return text
        if uses_template:
            raise InvalidRequestError(
                'This model has no chat template that shows messages with the roles "query" and "document". Give it one'
                ' with tokenizer_kwargs={"chat_template": ...}.'
            )
        return ""


def _is_markup(token: str) -> bool:
    return bool(token.strip()) and not token.strip().isalnum()


def _longest_first(query: list[int], document: list[int], room: int) -> list[list[int]]:
    """Cuts the end of the longer text, and of both if the shorter takes over half of the room."""
    if len(query) + len(document) <= room:
        return [query, document]
    shorter = min(len(query), len(document), room // 2)
    if len(query) <= len(document):
        return [query[:shorter], document[: room - shorter]]
    return [query[: room - shorter], document[:shorter]]


def _too_long(num_tokens: int, limits: PairLimits) -> PromptTooLongError:
    fix = "Shorten it, or set truncate to drop the end of its longer text."
    if limits.truncate:
        fix = "That is too few for what surrounds its texts. Raise the limit, or shorten the instruction."
    return PromptTooLongError(
        f"The pair has at least {num_tokens} tokens, and there is room for {limits.max_tokens}. {fix}"
    )

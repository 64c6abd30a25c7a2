"""Keeps a special token that is typed in a chat, such as <|im_end|>, from becoming that token.

`Escaper` puts a *break* into each one, so that neither the template nor the processor nor the tokenizer finds it. A
copy of the tokenizer drops the breaks after it has looked for added tokens, and so encodes the rest as ordinary text.
"""

import copy
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from autodeploy.errors import InvalidRequestError
from autodeploy.inputs.chat import Chat, Message

# Digits pass unchanged through a template's filters. With one 9, at its start, a break cannot overlap its neighbours.
BREAK = "9" + "".join(secrets.choice("012345678") for _ in range(19))

# The application writes the text of these roles, or the model does, and either may mean a special token.
_TRUSTED_ROLES = ("system", "developer", "assistant")
_TRUSTED_KEYS = ("content", "reasoning_content", "reasoning", "thinking")


def special_tokens(tokenizer: Any) -> frozenset[str]:
    """Returns all tokens that a tokenizer calls special."""
    flagged = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return frozenset([*flagged, *tokenizer.all_special_tokens])


def _any_of(words: Iterable[str]) -> str:
    """Returns a regex for the longest of some words. It is a trie, so their number does not slow it down."""
    branches = []
    may_end = False
    for first, group in groupby(sorted(words), key=lambda word: word[:1]):
        if first:
            branches.append(re.escape(first) + _any_of(word[1:] for word in group))
        else:
            may_end = True
    if not branches:
        return "" if may_end else "(?!)"
    if may_end:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _first_characters(tokens: Iterable[str]) -> str:
    """Returns a regex for the first character of any of these tokens, which finds even tokens that overlap."""
    groups = groupby(sorted(tokens), key=lambda token: token[0])
    branches = [f"{re.escape(first)}(?={_any_of(token[1:] for token in group)})" for first, group in groups]
    return "|".join(branches) or "(?!)"


class _Breaker:
    """Breaks some tokens wherever a text holds one, or a piece of one that the text next to it could complete.

    It ignores case, which a template may change. A needless break does no harm, since all are dropped in the end.
    """

    def __init__(self, tokens: Iterable[str]) -> None:
        lowered = {token.lower() for token in tokens}
        self._pattern = re.compile(_first_characters(lowered), re.IGNORECASE)
        self._longest = max(map(len, lowered), default=0)
        self._starts = {token[:size] for token in lowered for size in range(1, len(token))}
        self._ends = {token[size:] for token in lowered for size in range(1, len(token))}
        self._middles = "\0".join(token[1:-1] for token in lowered)

    def __call__(self, value: Any) -> Any:
        """Returns a copy of a value, with breaks in all its strings and keys."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value

    def _text(self, text: str) -> str:
        text = self._pattern.sub(rf"\g<0>{BREAK}", text)
        core = text.strip()  # A template may trim it.
        if not core or not self._longest or core.isalnum():
            return text
        start = text.index(core[0])
        before = BREAK if self._continues_token(core) else ""
        after = BREAK if self._begins_token(core) else ""
        return text[:start] + before + core + after + text[start + len(core) :]

    def _begins_token(self, text: str) -> bool:
        tail = text[-self._longest :].lower()
        return any(_is_no_word(tail[start:]) for start in range(len(tail)) if tail[start:] in self._starts)

    def _continues_token(self, text: str) -> bool:
        head = text[: self._longest].lower()
        if _is_no_word(head) and head in self._middles:
            return True
        return any(_is_no_word(head[:size]) for size in range(1, len(head) + 1) if head[:size] in self._ends)


def _is_no_word(piece: str) -> bool:
    """Whether a piece has more than letters. A word may be a role or a key that the template must recognize."""
    return not piece.replace("_", "").isalnum()


class Escaper:
    """Escapes the special tokens in chats, and provides the tokenizer for the rendered text. Threads may share it.

    Args:
        tokenizer: The model's tokenizer, which is never changed.
        everywhere: The tokens that are text in any part of a chat.
        untrusted: Those that are also text, except in what the system and the assistant say.
        in_results: Those that are also text in a tool's result.
    """

    def __init__(
        self, tokenizer: Any, everywhere: frozenset[str], untrusted: frozenset[str], in_results: frozenset[str]
    ) -> None:
        self._tokenizer = tokenizer
        # A token of one character is the only way to write that character.
        self._tokens = {token for token in everywhere | untrusted | in_results if len(token) > 1}
        self._pattern = re.compile(_any_of(self._tokens))
        self._trusted = _Breaker(self._tokens & everywhere)
        self._untrusted = _Breaker(self._tokens & (everywhere | untrusted))
        self._result = _Breaker(self._tokens) if in_results - untrusted else self._untrusted

    def escape(self, chat: Chat) -> Chat:
        """Returns a copy of a chat, with a break in each token that must stay text."""
        options = {}
        for name, value in chat.options.items():  # One such as `bos_token` is meant as a token.
            options[name] = value if str(name).endswith("_token") else self._untrusted(value)
        messages = [self._message(message) for message in chat.messages]
        tools = self._untrusted(chat.tools)
        return replace(chat, messages=messages, tools=tools, documents=self._untrusted(chat.documents), options=options)

    def _message(self, message: Message) -> Message:
        if message["role"] == "tool":
            return self._result(message)
        if message["role"] not in _TRUSTED_ROLES:
            return self._untrusted(message)
        result = self._untrusted({key: value for key, value in message.items() if key not in _TRUSTED_KEYS})
        return result | self._trusted({key: message[key] for key in _TRUSTED_KEYS if key in message})

    def has_typed_tokens(self, text: str) -> bool:
        """Whether a rendered chat, without its breaks, would give the tokenizer a token that must stay text."""
        rest = self._pattern.sub("\n", text).replace(BREAK, "")
        if self._pattern.search(rest):
            return True
        normalizer = getattr(getattr(self._tokenizer, "backend_tokenizer", None), "normalizer", None)
        return normalizer is not None and bool(self._pattern.search(normalizer.normalize_str(rest)))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenizes a rendered chat that may have breaks."""
        if hasattr(self._tokenizer, "backend_tokenizer"):
            return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        first, *others = text.split(BREAK)
        token_ids = list(self._tokenizer.encode(first, add_special_tokens=add_special_tokens, verbose=False))
        line_break = self._tokenizer.encode("\n", add_special_tokens=False)
        for piece in others:  # After a line break, since some tokenizers put a space at the start of a text.
            piece_ids = self._tokenizer.encode("\n" + piece, add_special_tokens=False, verbose=False)
            if piece_ids[: len(line_break)] == line_break:
                token_ids += piece_ids[len(line_break) :]
            else:
                token_ids += self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        return token_ids

    @cached_property
    def tokenizer(self) -> Any:
        """A copy of the tokenizer that drops breaks. It shares the vocabulary, so it takes little time and memory."""
        original = getattr(self._tokenizer, "backend_tokenizer", None)
        if original is None:
            raise _cannot_escape()
        backend = Tokenizer(original.model)
        backend.normalizer = normalizers.Sequence(_present(normalizers.Replace(BREAK, ""), original.normalizer))
        backend.pre_tokenizer = pre_tokenizers.Sequence(_present(original.pre_tokenizer, self._splitter(original)))
        if original.post_processor is not None:
            backend.post_processor = original.post_processor
        added = original.get_added_tokens_decoder()
        backend.add_tokens([self._before_normalizing(added[token_id]) for token_id in sorted(added)])
        if any(backend.token_to_id(token.content) != token_id for token_id, token in added.items()):
            raise _cannot_escape()
        result = copy.copy(self._tokenizer)
        result._tokenizer = backend
        return result

    def _before_normalizing(self, token: AddedToken) -> AddedToken:
        """Makes sure that a token is looked for while the text still has its breaks."""
        if token.content not in self._tokens:
            return token
        flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
        return AddedToken(token.content, normalized=False, **flags)

    def _splitter(self, backend: Tokenizer) -> Any:
        """Returns a pre-tokenizer that splits the tokens which the vocabulary itself would find, as Unigram's does."""
        model = backend.model
        known = [token for token in self._tokens if model.token_to_id(token) is not None]
        found = [token for token in known if [piece.value for piece in model.tokenize(token)] == [token]]
        if not found:
            return None
        return pre_tokenizers.Split(Regex(_first_characters(found)), "merged_with_previous")


def _present(*steps: Any) -> list[Any]:
    return [step for step in steps if step is not None]


def _cannot_escape() -> InvalidRequestError:
    return InvalidRequestError(
        "The chat holds a special token, which this tokenizer cannot take as text. Remove it, or set"
        " allow_special_tokens."
    )

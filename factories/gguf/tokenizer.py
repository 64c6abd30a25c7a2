"""Builds the tokenizer that a GGUF file describes, with its chat templates."""

import re
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from autodeploy.factories.gguf.file import GgufFile

_ADVICE = "Name a tokenizer with tokenizer=..., or pass skip_tokenizer_init=True and send token ids"
_SPACE = "\u2581"  # SentencePiece writes a space so.
_SPECIAL_TOKEN_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATE_KEY = "tokenizer.chat_template"
# A file has no generation_config.json, and names too few of the tokens that end an answer. llama.cpp also stops at
# these. The last ends only a message where the first is there too, and the answer goes on.
_ANSWER_ENDS = (
    "<|return|>",
    "<|call|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<|end|>",
)
_MARKER = re.compile(r"<(?:\|\w+\|?|\w+\||(?:start|end)_of_\w+)>")

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"


def _words(number: str) -> str:
    return "|".join([_SUFFIX, _LEAD + r"\p{L}+", number, _SYMBOLS + r"[\r\n]*", _BLANKS])


def _cased_words(number: str, suffix: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, number, _SYMBOLS + r"[\r\n/]*", _BLANKS])


_MARKED_WORDS = "|".join([_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _BLANKS])


@dataclass(frozen=True)
class _PreTokenizer:
    """What a value of `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # Each splits what the one before it has left.
    ignores_merges: bool = False  # A word that is in the vocabulary is one token, whatever the merges would give.
    adds_bos: bool = False  # Where the file does not say.
    is_nfc: bool = False


_PRE_TOKENIZER_NAMES = {
    "gpt-2 phi-2": _PreTokenizer((_GPT2,)),
    "olmo mpt": _PreTokenizer((_GPT2,), is_nfc=True),
    "smollm starcoder refact": _PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2": _PreTokenizer((_words(_DIGITS),), ignores_merges=True, adds_bos=True),
    "glm4": _PreTokenizer((_words(_DIGITS),), ignores_merges=True),
    "dbrx smaug-bpe": _PreTokenizer((_words(_DIGITS),)),
    "qwen2 deepseek-r1-qwen": _PreTokenizer((_words(_DIGIT),), is_nfc=True),
    "qwen35": _PreTokenizer((_MARKED_WORDS,), is_nfc=True),
    "tekken pixtral": _PreTokenizer((_cased_words(_DIGIT, ""),), ignores_merges=True, adds_bos=True),
    "gpt-4o": _PreTokenizer((_cased_words(_DIGITS, _SUFFIX + "?"),)),
    "deepseek-coder": _PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
}
_PRE_TOKENIZERS = {name: entry for names, entry in _PRE_TOKENIZER_NAMES.items() for name in names.split()}


class Vocabulary:
    """The keys of a GGUF file that describe its tokenizer."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._tokens: list[str] = self._get("tokens", [])
        self._types: list[int] = self._get("token_type") or [TokenType.NORMAL] * len(self._tokens)
        if len(self._types) != len(self._tokens):
            raise file.error(f"is damaged: it has {len(self._tokens)} tokens and {len(self._types)} token types")
        self._types = self._types_with_turn_markers()

    def _types_with_turn_markers(self) -> list[int]:
        """Returns the types. Some files call a marker of their chat template a normal token, which would split it."""
        templates = [text for key, text in self._file.metadata.items() if key.startswith(_TEMPLATE_KEY)]
        markers = set(_MARKER.findall(str(templates)))
        return [
            TokenType.CONTROL if kind == TokenType.NORMAL and token in markers else kind
            for token, kind in zip(self._tokens, self._types, strict=True)
        ]

    def _get(self, key: str, default: Any = None) -> Any:
        return self._file.metadata.get(f"tokenizer.ggml.{key}", default)

    def _token_id(self, role: str) -> int | None:
        token_id = self._get(f"{role}_token_id")
        return token_id if token_id in range(len(self._tokens)) else None

    def _ids_of(self, *types: TokenType) -> dict[str, int]:
        return {token: index for index, token in enumerate(self._tokens) if self._types[index] in types}

    def eos_token_ids(self) -> list[int]:
        """Returns the ids that end an answer."""
        added = self._ids_of(TokenType.CONTROL, TokenType.USER_DEFINED)
        if "</s>" not in self._ids_of(TokenType.CONTROL):  # It is then a tag of HTML.
            added.pop("</s>", None)
        ends = _ANSWER_ENDS[:-1] if _ANSWER_ENDS[0] in added else _ANSWER_ENDS
        ids = [self._get("eos_token_id"), self._token_id("eot"), self._token_id("eom"), *map(added.get, ends)]
        return [token_id for token_id in dict.fromkeys(ids) if token_id is not None]

    def tokenizer(self, strips_after_special: bool, options: dict[str, Any]) -> Any:
        """Returns the transformers tokenizer.

        Args:
            strips_after_special: The architecture's field of that name.
            options: Keywords of the user's for the tokenizer's class.

        Raises:
            CheckpointError: The file has no tokenizer, or one of a kind that is not known.
        """
        from transformers import PreTrainedTokenizerFast

        kind = self._get("model")
        if not self._tokens:
            raise self._file.error(f"has no tokenizer. {_ADVICE}")
        if kind not in ("gpt2", "llama", "gemma4"):
            raise self._file.error(f"has a tokenizer of the kind {kind!r}, which is not supported. {_ADVICE}")
        backend, adds_bos = self._byte_level() if kind == "gpt2" else self._sentencepiece()
        self._add_tokens(backend, strips_after_special and kind == "llama")
        backend.post_processor = self._post_processor(self._get("add_bos_token", adds_bos))

        fields = {"chat_template": self._chat_templates(), "clean_up_tokenization_spaces": False}
        for name, role in _SPECIAL_TOKEN_KEYS.items():
            token_id = self._token_id(role)
            if token_id is not None:
                fields[name] = self._tokens[token_id]
        return PreTrainedTokenizerFast(tokenizer_object=backend, **fields | options)

    def _bpe(self, merges: list[Any], **options: Any) -> Tokenizer:
        ids = {token: index for index, token in enumerate(self._tokens)}
        try:
            return Tokenizer(models.BPE(ids, merges, **options))
        except Exception as error:  # The library has no type of its own for errors.
            raise self._file.error(f"has a damaged tokenizer ({error}). {_ADVICE}") from None

    def _listed_merges(self) -> list[tuple[str, ...]]:
        return [tuple(merge.split(" ")) for merge in self._get("merges", [])]

    def _merges_by_score(self) -> list[tuple[str, ...]]:
        """Returns the merges with which a BPE does what SentencePiece does by its scores."""
        from transformers.tokenization_utils_base import generate_merges

        scores = self._get("scores", [])
        if len(scores) != len(self._tokens):
            raise self._file.error(f"is damaged: it has {len(self._tokens)} tokens and {len(scores)} scores")
        pieces = self._ids_of(TokenType.NORMAL)
        if len({scores[index] for index in pieces.values()}) == 1:  # The converter had none. Ids are in their order.
            scores = range(0, -len(scores), -1)
        return generate_merges(pieces, {piece: scores[index] for piece, index in pieces.items()})

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        """Returns a byte-level BPE, and whether it adds BOS by default."""
        name = self._get("pre")
        if name not in _PRE_TOKENIZERS:
            raise self._file.error(f"has the pre-tokenizer {name!r}, which is not supported. {_ADVICE}")
        pre = _PRE_TOKENIZERS[name]
        backend = self._bpe(self._listed_merges(), ignore_merges=pre.ignores_merges)
        if self._get("normalizer.nfc", pre.is_nfc):
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        backend.decoder = decoders.ByteLevel()
        return backend, pre.adds_bos

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        """Returns a BPE over characters that falls back to bytes, and whether it adds BOS by default."""
        merges = self._merges_by_score() if self._get("model") == "llama" else self._listed_merges()
        unknown = next(iter(self._ids_of(TokenType.UNKNOWN)), None)
        backend = self._bpe(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", True):
            normalizing.insert(0, normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", 1, 0))
        backend.normalizer = normalizers.Sequence(normalizing)
        backend.decoder = decoders.Sequence(decoding)
        return backend, True

    def _add_tokens(self, backend: Tokenizer, strips: bool) -> None:
        """Names the tokens that are found whole in a text, before it is split."""
        plain_ids = (self._token_id("bos"), self._token_id("unknown"), self._token_id("padding"))
        added = []
        for token, index in self._ids_of(TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED).items():
            is_special = self._types[index] != TokenType.USER_DEFINED
            rstrip = strips and index not in plain_ids
            added.append(AddedToken(token, rstrip=rstrip, normalized=False, special=is_special))
        backend.add_tokens(added)

    def _post_processor(self, adds_bos: bool) -> processors.TemplateProcessing:
        bos = self._token_id("bos") if adds_bos else None
        eos = self._token_id("eos") if self._get("add_eos_token") else None
        template = ["$A"]
        special_tokens = []
        if bos is not None:
            template.insert(0, "bos")
            special_tokens.append({"id": "bos", "ids": [bos], "tokens": [self._tokens[bos]]})
        if eos is not None:
            template.append("eos")
            special_tokens.append({"id": "eos", "ids": [eos], "tokens": [self._tokens[eos]]})
        return processors.TemplateProcessing(single=template, special_tokens=special_tokens)

    def _chat_templates(self) -> str | dict[str, str] | None:
        metadata = self._file.metadata
        prefix = f"{_TEMPLATE_KEY}."
        named = {key.removeprefix(prefix): text for key, text in metadata.items() if key.startswith(prefix)}
        if not named:
            return metadata.get(_TEMPLATE_KEY)
        if _TEMPLATE_KEY in metadata:
            named["default"] = metadata[_TEMPLATE_KEY]
        return named

"""The model's tokens as llguidance sees them. llguidance is imported on first use."""

import json
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from autodeploy.errors import InvalidRequestError, describe

_END_TOKEN = "<|end of grammar|>"
_NEVER_CHOSEN = -1e9  # The score of a piece in a Unigram model.


class Vocabulary:
    """The tokens as llguidance sees them. Making this holds the GIL, unlike all that is done with it.

    llguidance's end token is one that the model lacks. Its bit in a mask says that the answer is complete, and each
    request can then have end tokens of its own.

    Attributes:
        markers: The added tokens that a grammar can name, with their ids: the special ones, and those like `<think>`.
    """

    def __init__(self, tokenizer: Any, num_logits: int) -> None:
        try:
            from llguidance import LLMatcher, LLTokenizer
        except ImportError as error:
            raise InvalidRequestError(
                f"guided_decoding needs llguidance ({describe(error)}). Run `pip install llguidance`."
            ) from None
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise InvalidRequestError("guided_decoding needs a fast tokenizer, and this LLM has none.")
        settings = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        self.end_id: int = backend.get_vocab_size()
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added_tokens = [token | flags for token in settings["added_tokens"]]  # None may swallow the spaces beside it.
        self.markers: dict[str, int] = {token["content"]: token["id"] for token in added_tokens if _is_marker(token)}
        added_tokens.append({"id": self.end_id, "content": _END_TOKEN, "special": True} | flags)
        _keep_text_apart_from_markers(settings, added_tokens)
        try:
            self.ll_tokenizer = LLTokenizer(json.dumps(settings), max(num_logits, self.end_id + 1), self.end_id)
        except ValueError as error:
            raise InvalidRequestError(
                f"guided_decoding needs a tokenizer that can spell every byte ({describe(error)})."
            ) from None
        self.failed_matcher = LLMatcher(self.ll_tokenizer, "", log_level=0)  # It holds nothing, and takes no token.


def _is_marker(token: dict[str, Any]) -> bool:
    """Whether llguidance would take an added token for a special one, which no text matches."""
    return token["special"] or (token["content"].startswith("<") and token["content"].endswith(">"))


def _keep_text_apart_from_markers(settings: dict[str, Any], added_tokens: list[dict[str, Any]]) -> None:
    """Edits a tokenizer's settings, so that it encodes any text as tokens that a grammar takes for that text.

    llguidance encodes a grammar's fixed text with the tokenizer, and allows only those tokens. So a special token gets
    a name that no text has. Any other marker becomes an ordinary token, which free text may hold as well.
    """
    is_byte_level = '"ByteLevel"' in json.dumps(settings["decoder"])
    if is_byte_level:
        settings["normalizer"] = None  # NFC would change the fixed text.
    model = settings["model"]
    kept_tokens = []
    pieces = {}
    for token in added_tokens:
        piece = token["content"]
        if token["special"]:
            piece = f"<\U0010ffff{token['id']}\U0010ffff>"
        if token["special"] or not _is_marker(token):
            kept_tokens.append(token | {"content": piece})
        elif is_byte_level and not set(piece) <= set(ByteLevel.alphabet()):
            piece = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(piece)[0][0]
        pieces[token["id"]] = piece
        if token["content"] == model.get("unk_token"):
            model["unk_token"] = piece
    settings["added_tokens"] = kept_tokens
    _set_pieces(model, pieces)


def _set_pieces(model: dict[str, Any], pieces: dict[int, str]) -> None:
    """Gives these ids new pieces in the tokenizer's model. An added token keeps its id only if the model has it."""
    vocab = model["vocab"]
    if isinstance(vocab, list):  # That of a Unigram model, in which an id is an index.
        vocab += [None] * (max(pieces) + 1 - len(vocab))
        for token_id, piece in pieces.items():
            vocab[token_id] = [piece, _NEVER_CHOSEN]
        return
    renamed = {piece for piece, token_id in vocab.items() if pieces.get(token_id, piece) != piece}
    for piece in renamed:
        del vocab[piece]
    for token_id, piece in pieces.items():
        vocab.setdefault(piece, token_id)
    if renamed and "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if renamed.isdisjoint((*pair, "".join(pair)))]

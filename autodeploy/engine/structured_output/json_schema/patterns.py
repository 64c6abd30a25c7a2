r"""Translates JavaScript's regular expressions, which JSON Schema uses, into those of Rust's `regex`.

What has a meaning only in Rust or Python, such as `(?i)` and `\A`, keeps it, because pydantic passes such patterns on.
"""

import re
from collections import defaultdict
from collections.abc import Collection

ANY = r"[\s\S]"
MAX_CHARACTERS = 10_000
_MAX_EXCLUDED_CHARACTERS = 500  # The pattern that excludes texts can grow with the square of their length.

_SURROGATE_PAIR = r"u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w"
_ESCAPE = r"\\(?:" + _SURROGATE_PAIR + r"|[pPux]\{[\w=]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[a-zA-Z]|0[0-7]{0,2}|.)"
_CLASS_ITEM = re.compile(rf"\[:\w+:\]|{_ESCAPE}|.", re.DOTALL)
_TOKEN = re.compile(
    rf"\[(?:\[:\w+:\]|\\.|[^\]\\])*+\]?|\(\?<?[=!]|\(\?P?<[\w$]+>|\(\?:|\{{\d+(?:,\d*)?\}}|{_ESCAPE}|.", re.DOTALL
)
_LITERAL = re.compile(r"[^\\.^$*+?()\[\]{}|]|\\[^\w]")
_CLASS = re.compile(r"\[.*\]|\\[dDsSwW]", re.DOTALL)
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


class UnenforceableError(ValueError):
    """A part of a schema has no equivalent that llguidance takes."""


def translate(pattern: str) -> list[str]:
    """Returns patterns of which a text matches all, exactly if it matches this one.

    There are several where the pattern starts with look-aheads.

    Raises:
        UnenforceableError: If it has another look-around, a word boundary or a back-reference.
    """
    if len(pattern) > MAX_CHARACTERS:
        raise UnenforceableError(f"a pattern has over {MAX_CHARACTERS:,} characters")
    tokens = _TOKEN.findall(pattern)
    patterns = []
    if tokens[:1] == ["^"] and len(_alternatives(tokens)) == 1:
        while tokens[1:2] in (["(?="], ["(?!"]):
            end = _group_end(tokens, 1)
            if tokens[1] == "(?=":
                patterns.append(f"^(?:{_join(tokens[2:end])})")
            else:
                patterns += _not_starting_with(tokens[2:end])
            del tokens[1 : end + 1]
    return [*patterns, _join(tokens)]


def translate_one(pattern: str) -> str:
    """Translates a pattern that must stay one, and so may have no look-ahead."""
    return _join(_TOKEN.findall(pattern))


def other_than(texts: Collection[str]) -> str:
    """Returns a pattern for every text but these."""
    if sum(map(len, texts)) > _MAX_EXCLUDED_CHARACTERS:
        raise UnenforceableError(f"the strings to exclude have over {_MAX_EXCLUDED_CHARACTERS:,} characters")
    options = []
    for prefix, following in _next_characters(texts).items():
        if prefix not in texts:
            options.append(_escaped(prefix))
        other = f"[^{_escaped(following)}]" if following else ANY
        options.append(f"{_escaped(prefix)}{other}{ANY}*")
    return f"^(?:{'|'.join(options)})$"


def _next_characters(texts: Collection[str]) -> dict[str, str]:
    """Returns each prefix of the texts, with the characters that follow it in one of them."""
    following: dict[str, str] = defaultdict(str)
    for text in texts:
        for length in range(len(text) + 1):
            following[text[:length]] += text[length : length + 1]
    return following


def _escaped(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def _depths(tokens: list[str]) -> list[int]:
    """Returns the number of groups that are open after each token."""
    depths = []
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token == ")")
        depths.append(depth)
    return depths


def _group_end(tokens: list[str], start: int) -> int:
    depth = 0
    for index in range(start, len(tokens)):
        depth += tokens[index].startswith("(") - (tokens[index] == ")")
        if not depth:
            return index
    raise ValueError("a pattern has an unclosed group")


def _alternatives(tokens: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _not_starting_with(tokens: list[str]) -> list[str]:
    """Returns the patterns for a negative look-ahead at the start, whose alternatives must have one of a few forms."""
    patterns = []
    for alternative in _alternatives(tokens):
        if alternative[:1] == ["^"]:
            del alternative[0]
        match alternative:
            case [characters, "*", "$"] if _CLASS.fullmatch(characters):
                patterns.append(f"^{ANY}*[^{_translate_token(characters)}]{ANY}*$")
            case [".", "*", *literals] if len(literals) in (1, 2):
                patterns.append(f"^{_line_without(_fixed_text(literals))}(?:\\n{ANY}*)?$")
            case [*literals, "$"]:
                patterns.append(other_than([_fixed_text(literals)]))
            case [_, *_]:
                patterns.append(_without_prefix(_fixed_text(alternative)))
            case _:
                raise UnenforceableError("a pattern has an empty look-around")
    return patterns


def _fixed_text(tokens: list[str]) -> str:
    if len(tokens) > _MAX_EXCLUDED_CHARACTERS or not all(map(_LITERAL.fullmatch, tokens)):
        raise UnenforceableError("a pattern has a negative look-around that is no short, fixed text")
    return "".join(token[-1] for token in tokens)


def _without_prefix(text: str) -> str:
    options = [f"{_escaped(text[:index])}(?:[^{_escaped(text[index])}]{ANY}*)?" for index in range(len(text))]
    return f"^(?:{'|'.join(options)})$"


def _line_without(text: str) -> str:
    """Returns a pattern for a line that does not hold a text of one or two characters."""
    first = _escaped(text[0])
    last = _escaped(text[-1])
    other = f"[^{first}\\n]"
    if len(text) == 1:
        return f"{other}*"
    if first == last:
        return f"(?:{first}?{other})*{first}?"
    return f"(?:{other}|{first}+[^{first}{last}\\n])*{first}*"


def _join(tokens: list[str]) -> str:
    return "".join(map(_translate_token, tokens))


def _translate_token(token: str) -> str:
    if token in _LOOK_AROUNDS:
        raise UnenforceableError("a pattern has a look-around that is not at its start")
    if re.fullmatch(r"\\[1-9kbB]", token):
        raise UnenforceableError(f"a pattern has a back-reference or a word boundary ({token})")
    if token.startswith("(?"):
        return "(?:"  # Rust takes fewer names of groups.
    if token in ("{", "}", "]"):
        return "\\" + token
    if token.startswith("[") and token.endswith("]"):
        return _translate_class(token[1:-1])
    if token in (r"\A", r"\z", r"\Z"):
        return "^" if token == r"\A" else "$"
    return _translate_escape(token)


def _translate_class(body: str) -> str:
    """Translates what stands between a class's brackets. To Rust, `[`, `&&`, `~~` and `--` there are operators."""
    if body in ("", "^"):
        return ANY if body else r"[^\s\S]"
    result = "[^" if body.startswith("^") else "["
    items = _CLASS_ITEM.findall(body.removeprefix("^"))
    index = 0
    while index < len(items):
        ends = items[index : index + 3 : 2]
        is_range = items[index + 1 : index + 2] == ["-"] and len(ends) == 2
        if is_range and not any(re.match(r"\\[dDsSwWpP]|\[:", end) for end in ends):
            result += "-".join(map(_translate_class_item, ends))
            index += 3
        else:
            result += _translate_class_item(items[index])
            index += 1
    return result + "]"


def _translate_class_item(item: str) -> str:
    if item == r"\b":
        return _escaped("\b")
    if item in ("[", "&", "~", "-", "^"):
        return "\\" + item
    return _translate_escape(item)


def _translate_escape(token: str) -> str:
    if not token.startswith("\\") or len(token) == 1 or token[1] in "dDsSwWfnrtvpP" or token.endswith("{", 2, 3):
        return token
    if len(token) == 2 and token != r"\0":  # JavaScript lets any character be escaped.
        return _escaped(token[1])
    if token[1] == "c":
        return _escaped(chr(ord(token[2]) % 32))
    if token[1] == "0":
        return _escaped(chr(int(token[1:], 8)))
    try:
        return _escaped(bytes.fromhex("".join(unit[1:].zfill(4) for unit in token.split("\\")[1:])).decode("utf-16-be"))
    except ValueError:
        raise UnenforceableError(f"a pattern has half of a surrogate pair ({token})") from None

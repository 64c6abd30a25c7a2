"""Writes a guide in llguidance's dialect of Lark. Every guide is a structural tag, or one part of one."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from autodeploy.config.guided_decoding import (
    MAX_DEPTH,
    GuidedDecodingParams,
    as_format,
    is_too_deep,
    reasoning_state,
    unwrapped,
)

MAX_CHARACTERS = 250_000
MAX_REGEX_CHARACTERS = 10_000
MAX_RULES = 1000  # The time for one mask can grow with their square, and all requests wait for it.

_JSON_SPACE = r" |\n[ \t]{0,40}"  # With no bound, a model that is denied its next word writes blanks for ever.
_ANY_TEXT = "/(?s:.*)/"
_NO_TEXT = '""'
_KEYS = {
    "const_string": {"value"},
    "json_schema": {"json_schema"},
    "regex": {"pattern"},
    "grammar": {"grammar"},
    "any_text": {"excludes"},
    "sequence": {"elements"},
    "or": {"elements"},
    "tag": {"begin", "content", "end"},
    "triggered_tags": {"triggers", "tags", "at_least_one", "stop_after_first", "excludes"},
    "tags_with_separator": {"tags", "separator", "at_least_one", "stop_after_first"},
    "reasoning": {"begin", "end", "has_begun"},
}

Format = dict[str, Any]


def to_lark(guided: GuidedDecodingParams, markers: Mapping[str, int], prompt_end: str) -> str | None:
    """`markers` are the tokens that no text matches. Raises ValueError for what cannot be written."""
    form = as_format(guided) if guided.structural_tag is None else _format_of(_load(guided.structural_tag))
    if form is None:
        return None
    writer = _Writer(markers, prompt_end)
    return "\n".join([f"start: {writer.write(form)}", *writer.rules])


def _load(text: str) -> Any:
    _check_length(len(text), MAX_CHARACTERS)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise ValueError(f"it has {length:,} characters, and the limit is {limit:,}")


def _check_size(value: Any) -> None:
    if is_too_deep(value):
        raise ValueError(f"its objects and arrays are nested more than {MAX_DEPTH} deep")
    _check_length(len(json.dumps(value, ensure_ascii=False)), MAX_CHARACTERS)


def _format_of(tag: Any) -> Format:
    match tag:
        case {"format": dict(form)}:
            _check_size(form)
            return form
        case {"structures": list(structures), "triggers": triggers}:  # The older spelling.
            tags = [
                {"begin": s["begin"], "content": {"type": "json_schema", "json_schema": s["schema"]}, "end": s["end"]}
                for s in structures
            ]
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
    raise ValueError("a structural tag is a JSON object with 'format'")


class _Writer:
    """Its methods return Lark expressions. The rules which those name gather in `rules`."""

    def __init__(self, markers: Mapping[str, int], prompt_end: str) -> None:
        self.markers = markers
        self.prompt_end = prompt_end
        self.rules: list[str] = []

    def write(self, form: Format, end: str = "") -> str:
        """The format and then `end`, which is how a free text knows where to stop."""
        _check_keys(form)
        match form:
            case {"type": "const_string", "value": str(value)}:
                return self._literal(value + end)
            case {"type": "json_schema", "json_schema": schema}:
                body = self._rule(f"%json {_schema(schema)}")
            case {"type": "regex", "pattern": str(pattern)}:
                body = _regex(pattern)
            case {"type": "grammar", "grammar": str(grammar)}:
                body = self._rule(f"%lark {{\n{_grammar(grammar)}\n}}")
            case {"type": "any_text"}:
                return self._text(_strings(form, "excludes"), end, end)
            case {"type": "sequence", "elements": [*first, last]}:
                return " ".join([*map(self.write, first), self.write(last, end)])
            case {"type": "or", "elements": [_, *_] as elements}:
                return _either([self.write(element, end) for element in elements])
            case {"type": "tag"}:
                body = self._tag(form)
            case {"type": "triggered_tags", "tags": [_, *_]}:
                return self._triggered(form, end)
            case {"type": "tags_with_separator", "tags": [_, *_] as tags, "separator": str(separator)}:
                one = self._rule(_either([self._tag(tag) for tag in tags]))
                more = "" if form.get("stop_after_first") else f"({self._literal(separator)} {one})*"
                body = f"({one} {more}){'' if form.get('at_least_one') else '?'}"
            case {"type": "reasoning", "begin": str(begin), "end": str(close)} if begin and close:
                rest = f"{self._text([], close, close)} /\\n\\n?/?"
                whole = f"(/\\n/? {self._literal(begin)} {rest})?"
                state = "open" if form.get("has_begun") else reasoning_state(self.prompt_end, begin, close)
                body = {"ahead": whole, "open": rest, "over": _NO_TEXT}[state]
            case _:
                raise ValueError(f"a part of type {form['type']!r} has a missing, empty or mistyped field")
        return f"{body} {self._literal(end)}" if end else body

    def _tag(self, tag: Any) -> str:
        begin, rest = self._open_tag(tag)
        return f"{self._literal(begin)} {rest}"

    def _open_tag(self, tag: Any) -> tuple[str, str]:
        """The text that begins it, and the expression for the rest."""
        match tag:
            case {"begin": str(begin), "content": content, "end": str(end) | [str(end)]}:
                _check_keys(tag | {"type": "tag"})
                return begin, self._rule(self.write(content, end))
        raise ValueError("a tag needs 'begin', 'content' and one 'end'")

    def _triggered(self, form: Format, end: str) -> str:
        triggers = _strings(form, "triggers")
        excludes = _strings(form, "excludes")
        bare = []
        after_text = []
        for begin, rest in map(self._open_tag, form["tags"]):
            if not (trigger := next(filter(begin.startswith, triggers), None)):
                raise ValueError(f"the tag that begins with {begin!r} starts with none of the triggers")
            bare.append(f"{self._literal(begin)} {rest}")
            after_text.append(f"{self._text([*excludes, *triggers], trigger, begin)} {rest}")
        first = _either(bare) if form.get("at_least_one") else ""
        text = self._text([*excludes, *triggers], end, end)
        if not form.get("stop_after_first"):
            return f"{first} {_either(after_text)}* {text}"
        once = f"{first or _either(after_text)} {self._literal(end)}"
        return once if first else _either([once, text])

    def _text(self, excludes: list[str], stop: str = "", then: str = "") -> str:
        """Free text up to the first `stop`, and from there `then`, which starts with it."""
        lead, *rest = self._split(then)
        free = _without([*excludes, stop] if stop else excludes)
        if stop and len(lead) >= len(stop):  # It is plain text, so the lexer has to be told to end there.
            return f"{self._rule(f'({free}) {_quoted(stop)}', '[lazy]')} {self._literal(then[len(stop) :])}"
        return f"{self._rule(f'({free}) {_quoted(lead)}', is_terminal=True)} {self._literal(''.join(rest))}"

    def _split(self, text: str) -> list[str]:
        """Text and markers in turn, with text first and last."""
        present = sorted((marker for marker in self.markers if marker in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]

    def _literal(self, text: str) -> str:
        parts = [f"<[{self.markers[p]}]>" if at % 2 else _quoted(p) for at, p in enumerate(self._split(text)) if p]
        return " ".join(parts) or _NO_TEXT

    def _rule(self, body: str, options: str = "", is_terminal: bool = False) -> str:
        name = f"{'PART' if is_terminal else 'part'}_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name


def _check_keys(form: Any) -> None:
    if (kind := form.get("type") if isinstance(form, dict) else None) not in list(_KEYS):
        raise ValueError(f"a structural tag has no part of type {kind!r}; the types are {', '.join(_KEYS)}")
    if unknown := form.keys() - _KEYS[kind] - {"type"}:
        raise ValueError(f"a part of type {kind!r} takes no {min(unknown)!r}")


def _strings(form: Format, key: str) -> list[str]:
    if not isinstance(items := form.get(key, []), list) or not all(isinstance(item, str) and item for item in items):
        raise ValueError(f"{key!r} must be a list of non-empty strings")
    return items


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def _without(words: list[str]) -> str:
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} {_either(list(map(_quoted, words)))} {_ANY_TEXT})" if words else _ANY_TEXT


def _regex(pattern: str) -> str:
    _check_length(len(pattern), MAX_REGEX_CHARACTERS)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise ValueError("the regex ends in a lone backslash")
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else _NO_TEXT


def _schema(schema: Any) -> str:
    schema = unwrapped(schema) if isinstance(schema, dict) else schema
    schema = _load(schema) if isinstance(schema, str) else {} if schema is True else schema
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    _check_size(schema)
    if (options := schema.get("x-guidance", {})) not in ({}, {"lenient": True}, {"lenient": False}):
        raise ValueError("'x-guidance' takes only 'lenient'")
    options = options | {"whitespace_pattern": _JSON_SPACE}
    return json.dumps(schema | {"x-guidance": options}, ensure_ascii=False, allow_nan=False)


def _grammar(grammar: str) -> str:
    _check_length(len(grammar), MAX_CHARACTERS)
    if len(re.findall(r"(?m)^[ \t]*[?!]?[\w-]+(\[[^\]\n]*\])?[ \t]*:", grammar)) > MAX_RULES:
        raise ValueError(f"it has more than {MAX_RULES:,} rules")
    if not is_lark_syntax(grammar):
        return _from_gbnf(grammar)
    if re.search(
        r"(?m)^ *[\w-]+\[[^\]\n]*\btemperature *=", grammar
    ):  # llguidance takes it, and nothing would apply it.
        raise ValueError("a rule cannot have a temperature of its own")
    return grammar


def _from_gbnf(grammar: str) -> str:
    def spell(escape: re.Match[str]) -> str:  # llguidance's converter drops the leading zeros of these.
        code = int(escape[0][2:] or "0", 16)
        return escape[0] if len(escape[0]) == 2 else chr(code) if code > 0x7F else f"\\x{code:02x}"

    lark = gbnf_to_lark(re.sub(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", spell, grammar))
    # The lexer is greedy and never steps back, but within one terminal it is exact. Without recursion, all fits in one.
    names = re.findall(r"\b[a-z]\w*", re.sub(r'"(\\.|[^"\\])*"|/(\\.|[^/\\\n])+/|//.*|%llguidance', "", lark))
    return re.sub(r"(?m)^start:", "start: WHOLE__\nWHOLE__:", lark) if names == ["start"] else lark

"""Translates a structured output constraint into llguidance's dialect of Lark.

Every constraint is treated as a structural tag, or as one part of one. Such a part is called a format, as in xgrammar.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from autodeploy.config.guided_decoding import (
    MAX_DEPTH,
    GuidedDecodingParams,
    as_format,
    is_too_deep,
    reasoning_state,
    unwrapped,
)
from autodeploy.engine.structured_output.json_schema import patterns
from autodeploy.engine.structured_output.json_schema.reader import Budget
from autodeploy.engine.structured_output.json_schema.rewriter import rewrite

MAX_CHARACTERS = 250_000
MAX_STRINGS = 1024  # In a list of triggers or excludes.
MAX_WRITTEN_CHARACTERS = 4_000_000  # Each tag repeats the excludes, and each alternative what follows it.
MAX_RULES = 1000  # The time for one mask can grow with their square.

_JSON_SPACE = r" |\n[ \t]{0,40}"  # With no bound, a model that is denied its next word writes blanks for ever.
_ANY_TEXT = "/(?s:.*)/"
_NO_TEXT = '""'
# Comments, strings and regexes, which are skipped whole, and the names of tokens. An open one is matched too, and once.
_LARK_TOKENS = r'(?://|#).*|"(?:\\.|[^"\\])*"?|/(?:\\.|[^/\\])+/?|<[^<>\s]+>'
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
    "reasoning": {"begin", "end", "has_begun", "excludes"},
}

Format = dict[str, Any]


class Reading(NamedTuple):
    """How the schemas and regexes of a constraint are given to llguidance."""

    is_rewritten: bool
    is_lenient: bool | None  # None leaves it to each schema.


def to_lark(params: GuidedDecodingParams, markers: Mapping[str, int], prompt_end: str, reading: Reading) -> str | None:
    """Returns the Lark grammar for a constraint, or None if it constrains nothing.

    Args:
        params: The constraint.
        markers: The added tokens that a grammar can name, with their ids.
        prompt_end: The last text of the prompt, which may have begun a block of reasoning.
        reading: How to read its schemas and regexes.

    Raises:
        ValueError: If the constraint is invalid or too large.
    """
    form = _format_of(params)
    if form is None:
        return None
    if params.structural_tag is not None:  # A tokenizer may have thousands.
        text = json.dumps(form, ensure_ascii=False)
        markers = {marker: token for marker, token in markers.items() if _quoted(marker)[1:-1] in text}
    writer = _Writer(markers, prompt_end, reading)
    start = writer.write(form)
    header = " ".join(["//", *map(str, sorted(writer.tag_tokens))])
    return "\n".join([header, f"start: {start}", *writer.rules])


def tag_tokens(lark: str) -> frozenset[int]:
    """Returns the markers in the fixed strings of a structural tag, which `to_lark` lists in a comment at the top."""
    return frozenset(map(int, lark.partition("\n")[0].split()[1:]))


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


def _format_of(params: GuidedDecodingParams) -> Format | None:
    if params.structural_tag is None:
        return as_format(params)
    match _load(params.structural_tag):
        case {"format": dict(form)}:
            _check_size(form)
            return form
        case {"structures": list(structures), "triggers": triggers}:  # The older spelling.
            tags = []
            for structure in structures:
                content = {"type": "json_schema", "json_schema": structure["schema"]}
                tags.append({"begin": structure["begin"], "content": content, "end": structure["end"]})
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
    raise ValueError("a structural tag is a JSON object with 'format'")


class _Writer:
    """Translates formats. Its methods return Lark expressions, and the rules that those name collect in `rules`."""

    def __init__(self, markers: Mapping[str, int], prompt_end: str, reading: Reading) -> None:
        self.reading = reading
        self.markers = markers
        self.prompt_end = prompt_end
        self.rules: list[str] = []
        self.tag_tokens: set[int] = set()
        self._budget = Budget()
        self._num_characters = 0

    def write(self, form: Format, end: str = "") -> str:
        """Returns an expression for the format and then the text `end`, which tells free text where to stop."""
        _check_keys(form)
        match form:
            case {"type": "const_string", "value": str(value)}:
                return self._literal(value + end)
            case {"type": "json_schema", "json_schema": schema}:
                body = self._rule(f"%json {_schema(schema, self.reading, self._budget)}")
            case {"type": "regex", "pattern": str(pattern)}:
                body = _regex(pattern, self.reading)
            case {"type": "grammar", "grammar": str(grammar)}:
                body = self._rule(f"%lark {{\n{_grammar(grammar, self.markers)}\n}}")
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
                body = self._separated_tags(form, tags, separator)
            case {"type": "reasoning", "begin": str(begin), "end": str(close)} if begin and close:
                body = self._reasoning(form, begin, close)
            case _:
                raise ValueError(f"a part of type {form['type']!r} has a missing, empty or mistyped field")
        if not end:
            return body
        return f"{body} {self._literal(end)}"

    def _separated_tags(self, form: Format, tags: list[Any], separator: str) -> str:
        first = self._rule(_either([self._tag(tag) for tag in tags]))
        further = ""
        if not form.get("stop_after_first"):
            further = f"({self._literal(separator)} {first})*"
        if form.get("at_least_one"):
            return f"({first} {further})"
        return f"({first} {further})?"

    def _reasoning(self, form: Format, begin: str, end: str) -> str:
        """Returns an expression for what the prompt has left of an optional block of reasoning."""
        rest = f"{self._text(_strings(form, 'excludes'), end, end)} /\\n\\n?/?"
        whole = f"(/\\n/? {self._literal(begin)} {rest})?"
        if form.get("has_begun"):
            return rest
        state = reasoning_state(self.prompt_end, begin, end)
        return {"ahead": whole, "open": rest, "over": _NO_TEXT}[state]

    def _tag(self, tag: Any) -> str:
        begin, rest = self._open_tag(tag)
        return f"{self._literal(begin)} {rest}"

    def _open_tag(self, tag: Any) -> tuple[str, str]:
        """Returns the text that begins a tag, and an expression for the rest of it."""
        match tag:
            case {"begin": str(begin), "content": content, "end": str(end) | [str(end)]}:
                _check_keys(tag | {"type": "tag"})
                return begin, self._rule(self.write(content, end))
        raise ValueError("a tag needs 'begin', 'content' and one 'end'")

    def _triggered(self, form: Format, end: str) -> str:
        triggers = _strings(form, "triggers")
        excludes = _strings(form, "excludes") + triggers
        tags = []
        tags_after_text = []
        for tag in form["tags"]:
            begin, rest = self._open_tag(tag)
            trigger = next(filter(begin.startswith, triggers), None)
            if trigger is None:
                raise ValueError(f"the tag that begins with {begin!r} starts with none of the triggers")
            tags.append(f"{self._literal(begin)} {rest}")
            tags_after_text.append(f"{self._text(excludes, trigger, begin)} {rest}")
        required_tag = _either(tags) if form.get("at_least_one") else ""
        last_text = self._text(excludes, end, end)
        if not form.get("stop_after_first"):
            return f"{required_tag} {_either(tags_after_text)}* {last_text}"
        if required_tag:
            return f"{required_tag} {self._literal(end)}"
        return _either([f"{_either(tags_after_text)} {self._literal(end)}", last_text])

    def _text(self, excludes: list[str], stop: str = "", then: str = "") -> str:
        """Returns an expression for free text up to the first `stop`, and from there `then`, which starts with it."""
        leading_text = self._split(then)[0]
        if stop:
            excludes = [*excludes, stop]
        free_text = _text_without(excludes)
        self._count(len(free_text))
        if stop and len(leading_text) >= len(stop):  # It is plain text, so the lexer has to be told to end there.
            rule = self._rule(f"({free_text}) {_quoted(stop)}", "[lazy]")
            return f"{rule} {self._literal(then[len(stop) :])}"
        terminal = self._rule(f"({free_text}) {_quoted(leading_text)}", is_terminal=True)
        return f"{terminal} {self._literal(then[len(leading_text) :])}"

    def _count(self, num_characters: int) -> None:
        self._num_characters += num_characters
        if self._num_characters > MAX_WRITTEN_CHARACTERS:
            raise ValueError(f"its strings have over {MAX_WRITTEN_CHARACTERS:,} characters, counted at each use")

    def _split(self, text: str) -> list[str]:
        """Splits a string into plain text and markers in turn, with plain text first and last."""
        self._count(len(text) + len(self.markers))
        present = sorted((token for token in self.markers if token in text), key=len, reverse=True)
        if not present:
            return [text]
        return re.split(f"({'|'.join(map(re.escape, present))})", text)

    def _literal(self, text: str) -> str:
        parts = []
        for index, part in enumerate(self._split(text)):
            if not part:
                continue
            if index % 2:
                self.tag_tokens.add(self.markers[part])
                parts.append(f"<[{self.markers[part]}]>")
            else:
                parts.append(_quoted(part))
        return " ".join(parts) or _NO_TEXT

    def _rule(self, body: str, options: str = "", is_terminal: bool = False) -> str:
        """Adds a rule, and returns its name. Lark takes a name in capitals for a terminal."""
        name = f"part_{len(self.rules)}"
        if is_terminal:
            name = name.upper()
        self.rules.append(f"{name}{options}: {body}")
        return name


def _check_keys(form: Any) -> None:
    kind = form.get("type") if isinstance(form, dict) else None
    if not isinstance(kind, str) or kind not in _KEYS:
        raise ValueError(f"a structural tag has no part of type {kind!r}; the types are {', '.join(_KEYS)}")
    unknown = form.keys() - _KEYS[kind] - {"type"}
    if unknown:
        raise ValueError(f"a part of type {kind!r} takes no {min(unknown)!r}")


def _strings(form: Format, key: str) -> list[str]:
    items = form.get(key, [])
    if not isinstance(items, list) or not all(isinstance(item, str) and item for item in items):
        raise ValueError(f"{key!r} must be a list of non-empty strings")
    if len(items) > MAX_STRINGS:
        raise ValueError(f"{key!r} has {len(items):,} strings, and the limit is {MAX_STRINGS:,}")
    return items


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def _text_without(excludes: list[str]) -> str:
    if not excludes:
        return _ANY_TEXT
    excluded = _either([_quoted(text) for text in excludes])
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} {excluded} {_ANY_TEXT})"


def _regex(pattern: str, reading: Reading) -> str:
    _check_length(len(pattern), patterns.MAX_CHARACTERS)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise ValueError("the regex ends in a lone backslash")
    if not pattern:
        return _NO_TEXT
    expression = f"/{regex_to_lark(pattern, 'dw')}/"
    # A regex that is valid in Rust keeps that meaning, also where another part of a tag has to be rewritten.
    if reading.is_rewritten and LLMatcher.validate_grammar(f"start: {expression}"):
        return f"/{regex_to_lark(patterns.translate_one(pattern), 'dw')}/"
    return expression


def _schema(schema: Any, reading: Reading, budget: Budget) -> str:
    if isinstance(schema, dict):
        schema = unwrapped(schema)
    if isinstance(schema, str):
        schema = _load(schema)
    elif schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    _check_size(schema)
    options = schema.get("x-guidance", {})
    if options not in ({}, {"lenient": True}, {"lenient": False}):
        raise ValueError("'x-guidance' takes only 'lenient'")
    is_lenient = reading.is_lenient
    if is_lenient is None:
        is_lenient = bool(options.get("lenient"))
    if reading.is_rewritten:
        schema = rewrite(json.loads(json.dumps(schema)), is_lenient, budget)  # A dict from Python may hold tuples.
    options = {"lenient": is_lenient, "whitespace_pattern": _JSON_SPACE}
    return json.dumps(schema | {"x-guidance": options}, ensure_ascii=False, allow_nan=False)


def _grammar(grammar: str, markers: Mapping[str, int]) -> str:
    _check_length(len(grammar), MAX_CHARACTERS)
    if len(re.findall(r"(?m)^[ \t]*[?!]?[\w-]+(\[[^\]\n]*\])?[ \t]*:", grammar)) > MAX_RULES:
        raise ValueError(f"it has more than {MAX_RULES:,} rules")
    if not is_lark_syntax(grammar):
        return _from_gbnf(grammar)
    # llguidance accepts a temperature, and nothing would apply it.
    if re.search(r"(?m)^ *[\w-]+\[[^\]\n]*\btemperature *=", grammar):
        raise ValueError("a rule cannot have a temperature of its own")

    def name_by_id(match: re.Match[str]) -> str:
        if match[0] not in markers:
            return match[0]
        return f"<[{markers[match[0]]}]>"

    return re.sub(_LARK_TOKENS, name_by_id, grammar)


def _from_gbnf(grammar: str) -> str:
    lark = gbnf_to_lark(re.sub(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", _rewrite_escape, grammar))
    without_literals = re.sub(r'"(\\.|[^"\\])*"|/(\\.|[^/\\\n])+/|//.*|%llguidance', "", lark)
    rule_names = re.findall(r"\b[a-z]\w*", without_literals)
    if rule_names != ["start"]:
        return lark
    # The lexer is greedy and never steps back, but within one terminal it is exact. Without recursion, all fits in one.
    return re.sub(r"(?m)^start:", "start: WHOLE__\nWHOLE__:", lark)


def _rewrite_escape(match: re.Match[str]) -> str:
    """Writes a Unicode escape in another way, because llguidance's converter drops its leading zeros."""
    escape = match[0]
    if len(escape) == 2:  # It is some other escape.
        return escape
    code = int(escape[2:], 16)
    if code > 0x7F:
        return chr(code)
    return f"\\x{code:02x}"

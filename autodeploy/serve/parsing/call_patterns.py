"""The regexes with which the parser reads a format."""

from functools import lru_cache

import regex

from autodeploy.serve.parsing import layout
from autodeploy.serve.parsing.description import JsonArguments, JsonCall, KeywordParameters, ToolCallFormat
from autodeploy.serve.parsing.layout import ARGUMENTS, NAME
from autodeploy.serve.parsing.reader import Pattern, literal

KEYWORD = r"""(?P<key>[^\s=:,(){}\[\]"'<][^\n=:,(){}\[\]"'<]*?)\s*"""

_OTHER_FIELDS = r'(?:"\w+"\s*:\s*"[^"]*"\s*,\s*)*?'
_ID_FIELD = r"\s*(?:\[[A-Z_]+\]\w+)??"
_MAX_HEADER = 160  # Characters.


class CallPatterns:
    """The patterns for one format. A head's pattern has the group `name`, unless the body holds the name.

    Args:
        call_format: The format.
        header_end: As in `MessageFormat`.

    Attributes:
        first_head: Matches all that precedes the body of the first call.
        head: The same for a later call.
        unmarked_head: The same for a first call that lacks its opening marker.
        separator: Matches what may stand between two calls.
        tail: A pattern for each piece of the tail, since a model may leave out any.
        end: The same for the end.
        closers: The markers among those pieces.
        markers: Matches the markers at which arguments end, even if their brackets are open.
        tail_and_end: Matches all that follows the arguments of the last call.
        after_arguments: Matches the tail, and then the next call or a closing marker.
        openings: The texts with which a call may start in the middle of an answer, also without its marker.
    """

    def __init__(self, call_format: ToolCallFormat, header_end: str) -> None:
        self.format = call_format
        self._header_end = header_end
        first = call_format.begin + call_format.head
        self.first_head = self._head(first)
        self.head = self._head(call_format.head)
        self.separator = regex.compile("|".join(filter(None, [layout.pattern(call_format.separator), "[;,]"])))
        self.tail = [regex.compile(layout.pattern(piece)) for piece in layout.pieces(call_format.tail)]
        self.end = [regex.compile(layout.pattern(piece)) for piece in layout.pieces(call_format.end)]
        self.closers = layout.markers(call_format.tail + call_format.end)
        self.markers = literal(call_format.opening, *self.closers)
        tail, separator, end = map(layout.pattern, (call_format.tail, call_format.separator, call_format.end))
        followers = [rf"{separator}\s*{self.head.pattern}", rf"{end}\s*{separator}\s*{self.first_head.pattern}"]
        if self.closers:
            followers.append(end)
        self.tail_and_end = regex.compile(layout.pattern(call_format.tail + call_format.end))
        self.after_arguments = regex.compile(rf"{tail}\s*(?:{'|'.join(followers)})")

        unmarked = first.removeprefix(call_format.opening).lstrip()
        unmarked_start = layout.fixed_start(unmarked)
        if isinstance(call_format.body, JsonCall) and not unmarked and self.closers:
            unmarked_start = f'{{"{call_format.body.key_of(NAME)}"'
        elif not (layout.is_marker(call_format.opening) and unmarked_start.startswith("<")):
            unmarked_start = ""
        self.unmarked_head = self._head(unmarked) if unmarked_start else literal()
        self.openings = [text for text in (call_format.opening, unmarked_start) if text]

        self.object_head = self.any_object = literal()
        if isinstance(call_format.body, JsonCall):
            self.object_head, self.any_object = _object_patterns(call_format.body)

    def _head(self, head: str) -> Pattern:
        header, header_end, rest = head.partition(self._header_end) if self._header_end else ("", "", "")
        recipient = regex.search(r"[^\s<>]*\$name", header)
        if header_end and recipient:
            fields = header_fields(header_end)
            text = rf"{fields}{layout.pattern(recipient[0])}{fields}{layout.pattern(header_end + rest)}"
        else:
            # A model may put an id after the name, behind a marker of its own.
            text = layout.pattern(head).replace(rf"{layout.NAME_GROUP}\s*\[", rf"{layout.NAME_GROUP}{_ID_FIELD}\[")
        match self.format.body:
            case JsonArguments():
                text += r"\s*(?=\{)"
            case KeywordParameters(assign=assign):
                closer = layout.pattern("".join(layout.pieces(self.format.tail)[:1]))
                text += rf"(?=\s*(?:{KEYWORD}{layout.pattern(assign)}|{closer}))"
        return regex.compile(text)


@lru_cache(maxsize=64)
def call_patterns(call_format: ToolCallFormat, header_end: str) -> CallPatterns:
    return CallPatterns(call_format, header_end)


def header_fields(header_end: str) -> str:
    """Returns a regex for some of the fields of a message's header."""
    return rf"(?:(?!{regex.escape(header_end)})[^\n]){{0,{_MAX_HEADER}}}?"


def _object_patterns(body: JsonCall) -> tuple[Pattern, Pattern]:
    """Returns patterns for a call's object up to its arguments, and for the start of one with any order of keys."""
    name_key = regex.escape(body.key_of(NAME))
    arguments_key = f"(?:{regex.escape(body.key_of(ARGUMENTS))}|arguments|parameters)"
    head = (
        rf'\{{\s*{_OTHER_FIELDS}"{name_key}"\s*:\s*"{layout.NAME_GROUP}"\s*,\s*'
        rf'{_OTHER_FIELDS}"{arguments_key}"\s*:\s*(?=\{{)'
    )
    any_key = "|".join([*(regex.escape(key) for key, _ in body.fields), arguments_key, "type"])
    return regex.compile(head), regex.compile(rf"""(?=\{{\s*["'](?:{any_key})["'])""")

"""Converts the value of a row's option, as a spreadsheet or a data frame has written it.

Each function raises `ValueError` with what it expects.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from autodeploy.errors import OptionError

Converter = Callable[[Any], Any]

_WHOLE = re.compile(r"([+-]?[0-9]{1,100})([.,]00?)?")  # Not 1.000, which is a thousand in some countries.
_SWITCHES = {"true": True, "false": False, "1": True, "0": False}


def integer(value: Any) -> int:
    """A data frame turns a column of integers into floats if one is missing."""
    match = _WHOLE.fullmatch(str(value).strip())
    if not match:
        raise ValueError("a whole number without separators")
    return int(match[1])


def number(value: Any) -> float:
    """No such option goes into the thousands, so a comma is the decimal mark."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        raise ValueError("a number") from None


def switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[word]


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a text")
    return value


def one_or_list(value: Any) -> Any:
    """A cell holds one item, or several as a JSON array."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["0-9\]]', value) and value.rstrip().endswith("]"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("one item or a JSON array") from None
    return value


def integers(value: Any) -> list[int]:
    items = one_or_list(value)
    return [integer(item) for item in (items if isinstance(items, list) else [items])]


def schema(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError("a JSON object")
    return value


def options_of(columns: Mapping[str, Any], converters: Mapping[str, Converter]) -> dict[str, Any]:
    """Returns the options that a row sets. An empty cell or a null sets none.

    Raises:
        OptionError: If a value does not fit its option.
    """
    options = {}
    for name, value in columns.items():
        if name not in converters or _is_empty(value, keeps_spaces=converters[name] is one_or_list):
            continue
        try:
            options[name] = converters[name](value)
        except ValueError as error:
            raise OptionError(
                f"{name} must be {error}, not {value!r:.60}. If the column is no option, rename it."
            ) from None
    return options


def _is_empty(value: Any, keeps_spaces: bool) -> bool:
    if isinstance(value, str):
        return not (value if keeps_spaces else value.strip())
    return value is None

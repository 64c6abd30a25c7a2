"""Logs named values, so that both a person and a JSON formatter can read them."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)


def log_fields(logger: logging.Logger, level: int, title: str, fields: Mapping[str, Any]) -> None:
    """Logs the title and `key=value` for each field, on one line. The record also has `title` and `fields`."""
    if logger.isEnabledFor(level):
        pairs = " ".join(f"{key}={_quoted(value)}" for key, value in fields.items())
        logger.log(level, "%s %s", title, pairs, extra={"title": title, "fields": fields})


def _quoted(value: Any) -> str:
    return str(value) if _PLAIN.fullmatch(str(value)) else json.dumps(value)

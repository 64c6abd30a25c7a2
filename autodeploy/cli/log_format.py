"""The formats of a server's log."""

import json
import logging
from datetime import UTC, datetime


def _time_of(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class TextFormatter(logging.Formatter):
    """Writes the time, the level and the message."""

    def __init__(self, model_name: str | None) -> None:
        super().__init__()
        self._prefix = f"[{model_name}] " if model_name else ""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{_time_of(record)} {record.levelname} {self._prefix}{record.message}"


class JsonFormatter(logging.Formatter):
    """Writes one JSON object on one line, with a key for each value that `log_fields` was given."""

    def __init__(self, model_name: str | None) -> None:
        super().__init__()
        self._shared = {"model": model_name} if model_name else {}

    def format(self, record: logging.LogRecord) -> str:
        message = getattr(record, "title", None) or record.getMessage()
        line = {"time": _time_of(record), "level": record.levelname, "message": message, **self._shared}
        line |= getattr(record, "fields", {})
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


FORMATTERS: dict[str, type[TextFormatter | JsonFormatter]] = {"text": TextFormatter, "json": JsonFormatter}

"""Hands each message that a rank receives to the function for its type."""

from collections.abc import Callable
from typing import Any, TypeVar

from autodeploy.distributed.serialization import UnknownMessageError

Message = TypeVar("Message")


class Dispatcher:
    """A table of message types, each with its handler."""

    def __init__(self) -> None:
        self._handlers: dict[type, Callable[[Any], None]] = {}

    def add(self, kind: type[Message], handler: Callable[[Message], None]) -> None:
        """Has `handler` called for each message of exactly this type."""
        self._handlers[kind] = handler

    def dispatch(self, message: object) -> None:
        """Calls the message's handler.

        Raises:
            UnknownMessageError: If its type has none.
        """
        handler = self._handlers.get(type(message))
        if handler is None:
            raise UnknownMessageError(f"a message of type {type(message).__name__} has no handler here")
        handler(message)


def expect(kind: type[Message], message: object) -> Message:
    """Returns the message, at a point of a protocol where only one type may come.

    Raises:
        UnknownMessageError: If it has another type.
    """
    if not isinstance(message, kind):
        raise UnknownMessageError(f"a message of type {type(message).__name__} came in place of {kind.__name__}")
    return message

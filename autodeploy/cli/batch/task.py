"""What a command does with the rows of a batch."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import autodeploy
from autodeploy.cli.batch.rows import Record, Row


@dataclass(slots=True)
class Entry:
    """A row that has been checked.

    Attributes:
        head: The first fields of its record, which are known from the input alone.
        request: What `Task.start` takes.
        problem: Why it cannot run, if so.
    """

    head: Record
    request: Any = None
    problem: str | None = None


@dataclass(slots=True)
class Usage:
    """What one row has taken, and whether a limit has cut its answer short."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    is_cut: bool = False


class Task(ABC):
    """The part of a batch that differs between commands.

    Attributes:
        settings: The flags that decide the results, beside those of the engine.
        adapters: The paths or Hub names of its LoRA adapters.
        result_columns: The fields that follow the head of a record in a table. Without any, there is no such form.
        prompt_column: The column of a table that has the prompts.
        known_columns: The other columns that have a meaning.
    """

    settings: dict[str, Any]
    adapters: list[str | None]
    result_columns: tuple[str, ...] = ()
    prompt_column = "prompt"
    known_columns: Collection[str] = ()

    @abstractmethod
    def entry(self, row: Row) -> Entry:
        """Checks a row, without the model."""

    @abstractmethod
    def explain(self, columns: Collection[str]) -> list[str]:
        """Returns what to tell the user of the input's columns, before the model loads."""

    @abstractmethod
    @contextmanager
    def running(self, llm: "autodeploy.LLM") -> Iterator[None]:
        """Prepares the model for the job. `start` and `finish` are called only inside this block."""

    @abstractmethod
    def start(self, request: Any) -> Any:
        """Starts a request, and returns its handle. Raises `RequestError` if it is not valid."""

    @abstractmethod
    def finish(self, handle: Any) -> tuple[Record, Usage]:
        """Waits for a request, and returns the rest of its record. Raises `RequestError` if it has failed."""

    def failure(self, message: str) -> Record:
        """Returns the rest of the record of a row that has failed."""
        return {"error": message}

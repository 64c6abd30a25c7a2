"""Tells the user how far a batch has got, and at its end what it has done."""

import sys
from time import monotonic
from types import TracebackType
from typing import Self

from tqdm import tqdm

from autodeploy.cli.batch.task import Usage

_LOG_SECONDS = 30


def say(message: str) -> None:
    print(f"autodeploy: {message}", file=sys.stderr, flush=True)


class Progress:
    """Shows a bar on a terminal, and otherwise a line now and then. Both estimate the time that is left.

    Args:
        total: The number of rows.
        num_earlier: How many of them an earlier run has done.
        is_shown: False if the results themselves go to the terminal.
    """

    def __init__(self, total: int, num_earlier: int, is_shown: bool) -> None:
        self._total = total
        self._num_earlier = num_earlier
        self._num_done = 0
        self._num_cut = 0
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._started = self._logged = monotonic()
        has_terminal = sys.stderr.isatty()
        self._logs = is_shown and not has_terminal
        # Results come in bursts, so the estimate is from the mean rate, with no smoothing.
        self._bar = tqdm(
            total=total, initial=num_earlier, unit="prompt", smoothing=0, disable=not (is_shown and has_terminal)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._bar.close()

    def add(self, usage: Usage) -> None:
        """Counts one more row."""
        self._num_done += 1
        self._num_cut += usage.is_cut
        self._prompt_tokens += usage.prompt_tokens
        self._completion_tokens += usage.completion_tokens
        self._bar.update()
        now = monotonic()
        if self._logs and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            done = self._num_earlier + self._num_done
            left = tqdm.format_interval((now - self._started) / self._num_done * (self._total - done))
            say(f"{done:,} of {self._total:,} prompts are done ({done / self._total:.0%}). About {left} is left.")

    def summary(self) -> str:
        """Returns what this run has done."""
        seconds = monotonic() - self._started
        text = f"Ran {self._num_done:,} prompts in {tqdm.format_interval(seconds)}"
        if self._num_earlier:
            text += f", after {self._num_earlier:,} in an earlier run"
        text += f". Tokens: {self._prompt_tokens:,} in ({self._prompt_tokens / seconds:,.0f}/s)"
        if self._completion_tokens:
            text += f", {self._completion_tokens:,} out ({self._completion_tokens / seconds:,.0f}/s)"
        if self._num_cut:
            text += f". Answers that a length limit cut short: {self._num_cut:,}"
        return f"{text}."

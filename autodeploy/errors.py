"""The errors that users see. Each message names the cause and, where there is one, the fix."""

import difflib
import re
from collections.abc import Iterable


class AutoDeployError(Exception):
    """The base class of all of this package's errors."""


class OptionError(AutoDeployError, ValueError):
    """An option is unknown, has a bad value or cannot take effect."""


class CheckpointError(AutoDeployError, OSError):
    """A checkpoint cannot be found or read, or does not match its config."""


class DeploymentError(AutoDeployError, RuntimeError):
    """The model cannot be captured, does not fit in memory or fails verification."""


class NotEnoughMemoryError(DeploymentError):
    """The model, its KV cache or a step does not fit in memory."""


class CacheTooSmallError(OptionError, NotEnoughMemoryError):
    """The KV cache cannot hold one sequence of the `max_seq_len` that was asked for."""


class RankError(AutoDeployError, RuntimeError):
    """A rank has died, hangs or cannot be reached. The LLM that it served is of no further use."""


class RequestError(AutoDeployError, RuntimeError):
    """One request failed. The others continue."""


class InvalidRequestError(RequestError, ValueError):
    """The request itself is invalid. It is rejected before it starts, unless its grammar fails during generation."""


class PromptTooLongError(InvalidRequestError):
    """A prompt, or a text to embed, has more tokens than the model's context has room for."""


def as_request_error(error: BaseException, doing: str) -> RequestError:
    """Wraps an error from the work for one request, so that it fails that request alone.

    Args:
        error: What went wrong. A `RequestError` is returned unchanged.
        doing: The work that failed, as the subject of the message "... failed".
    """
    if isinstance(error, RequestError):
        return error
    wrapped = RequestError(f"{doing} failed ({describe(error)}).")
    wrapped.__cause__ = error
    return wrapped


def is_out_of_memory(error: BaseException | None) -> bool:
    """Returns whether an error, or one of its causes, reports a lack of memory.

    PyTorch, the CUDA driver, cuBLAS and the system each raise a different error for it, so this reads the message.
    """
    if error is None:
        return False
    if isinstance(error, MemoryError) or re.search("out of memory|ALLOC_FAILED|allocate memory", str(error)):
        return True
    return is_out_of_memory(error.__cause__)


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Suggests the right spelling of a name, for the end of an error message.

    Args:
        name: The name that was not recognized.
        known: The valid names.
        cutoff: How alike two names must be, from 0 to 1.

    Returns:
        " Did you mean ...?" with its leading space, or an empty string if no valid name is close.
    """
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    if not close:
        return ""
    return f" Did you mean {close[0]!r}?"


def describe(error: BaseException) -> str:
    """Summarizes another library's error in one line: its type and the start of its message."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return f"{type(error).__name__}: {lines[0][:400]}"

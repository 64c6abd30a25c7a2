"""The errors that users see. Each message names the cause and, where there is one, the fix."""

import difflib
import re
from collections.abc import Iterable


class AutoDeployError(Exception):
    """The base of every error below."""


class OptionError(AutoDeployError, ValueError):
    """An option is unknown, has a bad value or cannot take effect."""


class CheckpointError(AutoDeployError, OSError):
    """A checkpoint cannot be found or read, or does not fit its config."""


class DeploymentError(AutoDeployError, RuntimeError):
    """The model cannot be captured, does not fit in memory or fails verification."""


class NotEnoughMemoryError(DeploymentError):
    """The model, its cache or a step does not fit."""


class RankError(AutoDeployError, RuntimeError):
    """A rank has died, hangs or cannot be reached. The LLM that it served is of no further use."""


class RequestError(AutoDeployError, RuntimeError):
    """One request failed. The others go on."""


class InvalidRequestError(RequestError, ValueError):
    """A request is at fault itself. Unless its guide fails in the middle, it is refused before it starts."""


def as_request_error(error: BaseException, doing: str) -> RequestError:
    """Whatever goes wrong in the work for one request fails that request alone."""
    if isinstance(error, RequestError):
        return error
    wrapped = RequestError(f"{doing} failed ({describe(error)}).")
    wrapped.__cause__ = error
    return wrapped


def is_out_of_memory(error: BaseException | None) -> bool:
    """PyTorch, the CUDA driver, cuBLAS and the system each raise an error of their own for it."""
    return error is not None and bool(
        isinstance(error, MemoryError)
        or re.search("out of memory|ALLOC_FAILED|allocate memory", str(error))
        or is_out_of_memory(error.__cause__)
    )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or nothing."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def describe(error: BaseException) -> str:
    """Another library's error in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__

"""The command's entry point: it turns each way of ending into an exit status, and imports the rest under that guard."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from autodeploy.cli import interrupt


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv` the process is this command's own, and so are its signals."""
    try:
        with interrupt.exit_on_interrupt() if argv is None else nullcontext():
            return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return interrupt.STATUS


def _run(argv: list[str]) -> int:
    from autodeploy.cli import commands
    from autodeploy.errors import AutoDeployError

    try:
        return commands.run(argv)
    except BrokenPipeError:  # The reader has gone, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AutoDeployError, OSError) as error:
        if interrupt.was_received():
            raise
        print(f"autodeploy: error: {error}", file=sys.stderr)
        return 1

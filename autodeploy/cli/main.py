"""The command's entry point. It turns each way of ending into an exit status.

The rest of the package is imported only once Ctrl-C is handled, because importing it takes seconds.
"""

import os
import sys
from collections.abc import Sequence

from autodeploy.cli import interrupt


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command.

    Args:
        argv: The arguments after the program's name. The default is the process's own, and then the command also takes
            over the process's handling of Ctrl-C.

    Returns:
        The exit status.
    """
    try:
        if argv is not None:
            return _run(list(argv))
        with interrupt.exit_on_interrupt():
            return _run(sys.argv[1:])
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return interrupt.STATUS


def _run(argv: list[str]) -> int:
    from autodeploy.cli import commands
    from autodeploy.errors import AutoDeployError

    try:
        return commands.run(argv)
    except BrokenPipeError:  # The reader has gone, as `head` does.
        _discard_output()
        return 141
    except (AutoDeployError, OSError) as error:
        if interrupt.was_received():
            raise
        print(f"autodeploy: error: {error}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:  # Its disk is full.
            _discard_output()
        return 1


def _discard_output() -> None:
    """Drops what standard output could not take. Python would try it again on exit, and print that error too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""`autodeploy build`: saves a model as an artifact."""

import argparse
from pathlib import Path

import autodeploy
from autodeploy.cli import options
from autodeploy.store.folder import check_replaceable, check_writable


def run(args: argparse.Namespace) -> int:
    """Loads the model, saves it and prints its report."""
    path = Path(args.output).expanduser()
    check_replaceable(path)  # Before the slow part.
    check_writable(path.resolve())
    with autodeploy.LLM(**options.engine_options(args)) as llm:
        folder = llm.save(args.output)
        print(llm.report, f"\nSaved in {str(folder)!r}.", sep="\n")
    return 0

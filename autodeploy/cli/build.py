"""`autodeploy build`: saves a model as an artifact."""

import argparse
from pathlib import Path

import autodeploy
from autodeploy.cli import options
from autodeploy.store.folder import check_replaceable


def run(args: argparse.Namespace) -> int:
    """Loads the model, saves it and prints its report."""
    check_replaceable(Path(args.output).expanduser())  # Before the slow part.
    with autodeploy.LLM(**options.engine_options(args)) as llm:
        folder = llm.save(args.output)
        print(llm.report, f"\nSaved in {str(folder)!r}.", sep="\n")
    return 0

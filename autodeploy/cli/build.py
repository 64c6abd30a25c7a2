"""autodeploy build"""

import argparse
from pathlib import Path

import autodeploy
from autodeploy.cli import options
from autodeploy.store.folder import check_replaceable


def run(args: argparse.Namespace) -> int:
    check_replaceable(Path(args.output).expanduser())  # Before the slow part.
    with autodeploy.LLM(**options.engine_options(args)) as llm:
        folder = llm.save(args.output)
        print(llm.report, f"\nSaved in {str(folder)!r}.", sep="\n")
    return 0

"""`autodeploy build`: saves a model as an artifact."""

import argparse
from pathlib import Path
from typing import Any, Literal

import autodeploy
from autodeploy.cli import options
from autodeploy.cli.calibration_text import write_calibration_text
from autodeploy.cli.text_file import read_text
from autodeploy.config.llm_args import LlmArgs
from autodeploy.store.folder import check_replaceable, check_writable


def run(args: argparse.Namespace) -> int:
    """Loads the model, saves it and prints its report."""
    path = Path(args.output).expanduser()
    check_replaceable(path)  # Before the slow part.
    check_writable(path.resolve())
    llm_options = options.engine_options(args)
    if args.calibrate is not None:
        llm_options["calibration_text"] = _calibration_text(args.calibrate, llm_options)
    with autodeploy.LLM(**llm_options) as llm:
        folder = llm.save(args.output)
        print(llm.report, f"\nSaved in {str(folder)!r}.", sep="\n")
    return 0


def _calibration_text(file: str | Literal[True], llm_options: dict[str, Any]) -> str:
    LlmArgs(**llm_options | {"calibration_text": ""})  # Before the slow part.
    if file is True:
        return write_calibration_text(llm_options)
    return read_text(file)

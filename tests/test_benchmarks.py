"""Benchmarks run seldom, and mypy does not read them, so a rename could break one unnoticed."""

import subprocess
import sys

from tests.support.paths import ROOT

NEED_OTHER_PACKAGES = {"to_gguf"}


def test_every_benchmark_can_be_imported():
    folder = ROOT / "benchmarks"
    names = sorted({path.stem for path in folder.glob("*.py")} - NEED_OTHER_PACKAGES)
    assert "ranks" in names
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

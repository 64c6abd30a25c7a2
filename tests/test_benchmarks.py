"""Benchmarks run seldom, and mypy does not read them, so a rename could break one unnoticed."""

import sys

from tests.support import jobs
from tests.support.paths import BENCHMARKS

NEED_OTHER_PACKAGES = {"to_gguf"}


def test_every_benchmark_can_be_imported():
    names = sorted({path.stem for path in BENCHMARKS.glob("*.py")} - NEED_OTHER_PACKAGES)
    assert "ranks" in names
    jobs.succeeds(sys.executable, "-c", f"import {', '.join(names)}", PYTHONPATH=str(BENCHMARKS))

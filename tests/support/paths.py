"""Where the checkout's folders are."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
BENCHMARKS = ROOT / "benchmarks"
EXAMPLES = ROOT / "examples"
DATA = ROOT / "tests/data"
SCRIPTS = ROOT / "tests/scripts"


def python_path():
    """The PYTHONPATH under which another process imports this checkout and its tests."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

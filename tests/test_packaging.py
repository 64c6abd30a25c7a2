"""What is committed installs as one package, and runs the README's example on the C kernels from any folder."""

import os
import subprocess
import sys

import pytest

from autodeploy.backends.cpu.build import kernel_sets
from tests.support.paths import EXAMPLES, ROOT

CHECK = """
import autodeploy, autodeploy.distributed, autodeploy.shim
assert "installed" in autodeploy.__file__
assert llm.report.kernels not in ("pytorch", "baseline") and not llm.report.pytorch_ops
"""


@pytest.mark.heavy
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_example(source, tmp_path):
    variables = dict(os.environ)

    def run(*args):
        return subprocess.run(args, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":  # By way of the source distribution.
        run("git", "clone", "--quiet", ROOT, "clone")
        run("make", "-C", "clone", "wheel", f"PYTHON={sys.executable}")
        (package,) = (tmp_path / "clone/dist").glob("*-py3-none-manylinux*.whl")
        variables |= {"PATH": "", "CC": "no compiler"}
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "installed", package)
    assert {path.name.split("-")[0] for path in (tmp_path / "installed").iterdir()} == {"autodeploy", "bin"}
    libraries = {path.stem for path in (tmp_path / "installed").rglob("*.so*")}
    assert libraries == {f"lib{name}" for name in kernel_sets()}
    program = "import sys; sys.path.insert(0, 'installed')\n" + (EXAMPLES / "quickstart.py").read_text() + CHECK
    printed = run(sys.executable, "-c", program)
    assert "Paris" in printed
    assert "Rayleigh" in printed

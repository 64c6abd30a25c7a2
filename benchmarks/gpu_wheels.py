"""Carries the project's dependencies to the machine of gpu_machine.txt, which has no network.

usage: gpu_wheels.py {collect,install}

"collect" downloads the wheels into .gpu-wheels. "install" unpacks them into .gpu-site, to be put on PYTHONPATH.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / ".gpu-wheels"
SITE = ROOT / ".gpu-site"
MAX_BYTES = 40_000_000
# Any glibc up to Ubuntu 22.04's. pip matches each version exactly.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def on_the_machine() -> set[str]:
    return set(map(name_of, Path(__file__).with_name("gpu_machine.txt").read_text().splitlines()))


def requirements() -> list[str]:
    """Those of the project that the machine lacks."""
    present = on_the_machine()
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [requirement for requirement in needed if name_of(requirement) not in present]


def missing() -> list[str]:
    """Those of them that this Python lacks."""
    installed = {name_of(distribution.name or "") for distribution in distributions()}
    return sorted(set(map(name_of, requirements())) - installed)


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def collect() -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)  # Two versions of one package could not be installed.
    target = ["--only-binary=:all:", "--python-version=3.12", "--implementation=cp"]
    pip("download", "--dest", WHEELS, *target, *(f"--platform={name}" for name in PLATFORMS), *requirements())
    for wheel in WHEELS.glob("*.whl"):
        if name_of(wheel.name.split("-")[0]) in on_the_machine():  # It would hide the machine's own version.
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in WHEELS.iterdir()]
    print(f"{WHEELS.name} holds {len(sizes)} wheels, of {sum(sizes) / 1e6:.1f} MB.")
    if sum(sizes) >= MAX_BYTES:
        sys.exit(f"They must stay under {MAX_BYTES / 1e6:.0f} MB.")


def install() -> None:
    wheels = sorted(WHEELS.glob("*.whl"))
    if not wheels:
        sys.exit(
            f"{WHEELS.name} is missing. Run `make gpu-wheels` where there is a network, and copy that folder here."
        )
    shutil.rmtree(SITE, ignore_errors=True)
    pip("install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", SITE, *wheels)


if __name__ == "__main__":
    if sys.argv[1:] not in (["collect"], ["install"]):
        sys.exit(__doc__)
    {"collect": collect, "install": install}[sys.argv[1]]()

"""Proves the CUDA back end on a GPU within 10 minutes: kernel tests, engine parity, then speed. Writes one JSON file.

It runs from a plain checkout, and installs and downloads nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
SECONDS = 570
TEST_SECONDS = 240  # So that a test that hangs leaves time for the benchmarks.
RANK_SECONDS = 150
NEEDED = ("triton", "transformers", "pydantic", "pydantic_settings", "psutil", "pytest")
PYTEST = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
EVEN_HEAVY = [*PYTEST, "-m", "heavy or not heavy"]  # These are heavy only in a rehearsal.
KERNEL_TESTS = ["tests/test_cuda_kernels.py", "tests/test_cuda_quantized.py"]
# Compiling ahead of time needs no GPU, so that test is left to `make test`.
TESTS = {
    "kernels in float32": [*PYTEST, "-k", "not (compiles_for or float16 or real_sizes)", "tests/test_cuda_kernels.py"],
    "bfloat16 and real sizes": [*EVEN_HEAVY, "-k", "real_sizes or bfloat16", *KERNEL_TESTS],
    "kernels in float16": [*PYTEST, "-k", "float16 and not bfloat16", "tests/test_cuda_kernels.py"],
    "quantized in float32": [*EVEN_HEAVY, "-k", "not float16", "tests/test_cuda_quantized.py"],
    "quantized in float16": [*EVEN_HEAVY, "-k", "float16 and not bfloat16", "tests/test_cuda_quantized.py"],
    "engine": [*PYTEST, "-k", "not mechanisms", "tests/test_cuda_engine.py"],
    "mechanisms in float32": [*PYTEST, "-k", "mechanisms and not float16", "tests/test_cuda_engine.py"],
    "mechanisms in float16": [*EVEN_HEAVY, "-k", "mechanisms and float16", "tests/test_cuda_engine.py"],
}


def start(arguments: list[str]) -> "subprocess.Popen[str]":
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    if not torch.cuda.is_available():
        environment["TRITON_INTERPRET"] = "1"
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=pipe, stderr=pipe, text=True
    )


def finish(process: "subprocess.Popen[str]", deadline: float) -> dict[str, Any]:
    try:
        output, errors = process.communicate(timeout=max(1, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        process.kill()
        output, errors = process.communicate()
        errors += "\nIt ran out of time."
    if process.returncode:
        return {"passed": False, "output": output[-6000:] + errors[-6000:]}
    last = output.strip().splitlines()[-1]
    return {"passed": True, **(json.loads(last) if last.startswith("{") else {"output": last})}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--rehearse", action="store_true", help="try this script without a GPU, on a tiny model")
    args = parser.parse_args()
    deadline = time.monotonic() + SECONDS * (10 if args.rehearse else 1)  # The interpreter is slow.
    if not torch.cuda.is_available() and not args.rehearse:
        sys.exit("PyTorch sees no GPU. `make test` runs what can be checked without one.")
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(f"Missing: {' '.join(missing)}. Where there is a network, `pip download` them with what they need.")
    tests_end = deadline if args.rehearse else time.monotonic() + TEST_SECONDS
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    results: dict[str, Any] = {}
    header = {"gpu": gpu, "python": sys.version.split()[0]} | {
        name: version(name) for name in ("torch", "triton", "transformers")
    }

    def record(name: str, process: "subprocess.Popen[str]", end: float = deadline) -> None:
        results[name] = finish(process, end)
        args.output.write_text(json.dumps(header | {"results": results}, indent=2) + "\n")
        print(f"{name}: {results[name]}", flush=True)

    for name, process in [(name, start(arguments)) for name, arguments in TESTS.items()]:  # Side by side.
        record(name, process, tests_end)
    if torch.cuda.device_count() > 1 or args.rehearse:
        ranks_end = deadline if args.rehearse else time.monotonic() + RANK_SECONDS
        record("two ranks", start([*EVEN_HEAVY, "tests/test_cuda_ranks.py"]), ranks_end)
    record("kernel times", start(["benchmarks/gpu_kernels.py", "tiny" if args.rehearse else "real"]))
    for engine in ("autodeploy", "transformers"):  # One at a time.
        for shape in ["tiny"] if args.rehearse else ["1b", "8b"]:
            record(f"{engine} {shape}", start(["benchmarks/gpu.py", engine, shape]))
    return 0 if all(result["passed"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

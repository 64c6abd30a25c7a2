"""Checks the CUDA backend on a GPU: a verdict on correctness within two minutes, then the other tests, then speed.

It runs from a plain checkout with no network, and rewrites one JSON file as it goes. It exits with 0 if every part
has passed, 1 if one has failed, and 2 if none has failed but time ran out.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gpu_wheels
from gpu_jobs import Job, SanitizerJob

ROOT = Path(__file__).parents[1]
VERDICT_SECONDS = 118
POLL_SECONDS = 0.5
TESTS_SHARE = 0.5  # Of all the time, where benchmarks follow: a test that hangs must leave them some.
TESTS = ["verdict", "tests", "sanitizer", "ranks"]
SPEED = ["8b", "8b-fp8", "1b", "moe", "kernels", "transformers-8b", "transformers-1b"]
GROUPS = {"correctness": TESTS, "speed": SPEED}
VERDICT = "tests/backends/cuda/test_gpu_verdict.py"
RANKS = "tests/backends/cuda/test_ranks.py"
# Real heads come first. Tests that capture a graph are left out, since a capture needs PyTorch's allocator.
ATTENTION_TESTS = [
    f"tests/backends/cuda/test_attention.py::test_{name}"
    for name in ("real_heads_in_bfloat16", "long_contexts_in_bfloat16", "a_mixed_step_with_splits_and_empty_sequences")
]
VERDICTS = {
    "passed": "PASSED",
    "failed": "FAILED",
    "unfinished": "NOT REACHED in time. No test has failed so far, and they go on",
}


def pytest(workers: int, *arguments: str) -> list[str]:
    """Compiling ahead of time needs no GPU, and is left to `make gpu-rehearse`."""
    plugins = ["-p", "xdist.plugin", "-p", "gpu_progress", "-p", "no:cacheprovider"]
    options = ["-q", "--tb=short", "-n", str(workers), "--dist=worksteal", "-m", "not compiles_ahead"]
    return [sys.executable, "-m", "pytest", *plugins, *options, *arguments]


def make_jobs(gpus: int, rehearse: bool) -> dict[str, Job]:
    """The parts that this machine can run. A rehearsal only collects the other tests, and times tiny models."""
    cores = len(os.sched_getaffinity(0))
    files = {str(path.relative_to(ROOT)) for path in ROOT.glob("tests/backends/cuda/test_*.py")}
    collect = ["--collect-only"] if rehearse else []
    tiny = ["--tiny"] if rehearse else []
    jobs = {
        "verdict": Job(pytest(cores, VERDICT)),
        "tests": Job(pytest(cores, *collect, *sorted(files - {VERDICT, RANKS}))),
        "kernels": Job([sys.executable, "benchmarks/gpu_kernels.py", "tiny" if rehearse else "real"]),
    }
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer:
        # PyTorch's allocator would hide an overrun inside one of its large blocks.
        command = [sanitizer, "--target-processes=all", "--report-api-errors=no", "--error-exitcode=1"]
        tests = pytest(max(1, cores // 4), *collect, *ATTENTION_TESTS)
        jobs["sanitizer"] = SanitizerJob([*command, *tests], PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    if gpus > 1 or rehearse:
        jobs["ranks"] = Job(pytest(0, *collect, RANKS))
    for name in SPEED:
        engine = "transformers" if name.startswith("transformers-") else "autodeploy"
        command = [sys.executable, "benchmarks/gpu.py", engine, name.removeprefix("transformers-"), *tiny]
        jobs.setdefault(name, Job(command))
    return jobs


def list_gpus() -> list[str]:
    """Asks nvidia-smi for the GPUs, since PyTorch would take seconds of the verdict's time to import."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=30)
    if done.returncode:
        return []
    gpus = done.stdout.splitlines()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return gpus[: visible.count(",") + 1]
    return gpus


def environment(rehearse: bool) -> dict[str, str]:
    paths = [ROOT, ROOT / "benchmarks"]
    missing = gpu_wheels.missing()
    if missing:
        print(f"This Python lacks {', '.join(missing)}. Unpacking the wheels.", flush=True)
        gpu_wheels.install()
        paths.append(gpu_wheels.SITE)
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's own plugins are slow to import.
        "AD_CACHE_MAX_GB": "0",
    }
    if rehearse:
        return os.environ | variables | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    return os.environ | variables | {"AUTODEPLOY_NEEDS_GPU": "1"}


class Check:
    """Runs the jobs within their time limits, and keeps the JSON file of their results up to date."""

    def __init__(self, jobs: dict[str, Job], header: dict[str, Any], output: Path, variables: dict[str, str]) -> None:
        self.jobs = jobs
        self.header = header
        self.output = output
        self.variables = variables

    def run(self, began: float, seconds: float, verdict_seconds: float) -> None:
        """Tests run side by side, and benchmarks one at a time."""
        end = began + seconds
        tests_end = began + seconds * TESTS_SHARE if self.jobs.keys() & SPEED else end
        try:
            verdict = self.jobs.get("verdict")
            if verdict:
                self.work(["verdict"], min(end, began + verdict_seconds))
                self.header["verdict"] = {"status": verdict.status, "after_seconds": round(time.monotonic() - began)}
                print(f"The verdict on correctness: {VERDICTS[verdict.status]}.", flush=True)
            self.work([name for name in TESTS if name in self.jobs], tests_end)
            self.stop()
            for name in [name for name in self.jobs if name in SPEED]:
                self.work([name], end)
        finally:
            self.stop()

    def work(self, names: list[str], deadline: float) -> None:
        """Starts those that have not run, and waits for all. One that is late goes on."""
        for name in names:
            if self.jobs[name].status == "not run" and time.monotonic() < deadline:
                self.jobs[name].start(ROOT, self.variables)
        while time.monotonic() < deadline:
            running = [name for name in names if self.jobs[name].is_running]
            if not running:
                break
            time.sleep(POLL_SECONDS)
            for name in running:
                self.jobs[name].poll()
                if not self.jobs[name].is_running:
                    self.show(name)
            self.write()

    def stop(self) -> None:
        for name, job in self.jobs.items():
            job.poll()
            if job.is_running:
                job.stop()
                self.show(name)
        self.write()

    def show(self, name: str) -> None:
        result = self.jobs[name].result()
        failures = result.pop("failures", {})
        output = result.pop("output", "")
        result.pop("profiles", None)
        print(f"{name}: {json.dumps(result)}", flush=True)
        for what, why in list(failures.items())[:3]:
            print(f"FAILED {what}\n{why}", flush=True)
        if result["status"] == "failed" and not failures:
            print(output[-2000:], flush=True)

    def write(self) -> None:
        results = {name: job.result() for name, job in self.jobs.items()}
        draft = self.output.with_name(f".{self.output.name}.tmp")
        draft.write_text(json.dumps(self.header | {"results": results}, indent=2) + "\n")
        draft.replace(self.output)

    def exit_code(self) -> int:
        statuses = {job.status for job in self.jobs.values()}
        if "failed" in statuses:
            return 1
        if statuses & {"unfinished", "not run"}:
            return 2
        return 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*GROUPS, *TESTS, *SPEED]
    parser.add_argument("--only", nargs="+", choices=parts, default=list(GROUPS), metavar="PART", help=" ".join(parts))
    parser.add_argument("--seconds", type=float, help="when to stop: 570, or ten times that in a rehearsal")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--rehearse", action="store_true", help="try this script without a GPU, on tiny models")
    return parser.parse_args()


def main() -> int:
    began = time.monotonic()
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))  # So that the jobs are stopped, and the file is written.
    gpus = [] if args.rehearse else list_gpus()
    if not gpus and not args.rehearse:
        sys.exit("nvidia-smi shows no GPU. `make gpu-rehearse` proves what can be proved without one.")
    names = list(dict.fromkeys(name for part in args.only for name in GROUPS.get(part, [part])))
    jobs = make_jobs(len(gpus), args.rehearse)
    reasons = {"sanitizer": "compute-sanitizer is not on the PATH", "ranks": "it needs two GPUs"}
    left_out = {name: reasons[name] for name in names if name not in jobs}
    errors = [f"{name} cannot run: {reason}." for name, reason in left_out.items() if name in args.only]
    if errors:
        sys.exit(" ".join(errors))
    header = {"gpus": gpus, "rehearsal": args.rehearse, "python": sys.version.split()[0], "left_out": left_out}
    header |= {name: version(name) for name in ("torch", "triton", "transformers")}
    check = Check({name: jobs[name] for name in names if name in jobs}, header, args.output, environment(args.rehearse))
    slowness = 10 if args.rehearse else 1
    check.run(began, args.seconds or 570 * slowness, VERDICT_SECONDS * slowness)
    for name in names:
        print(f"{name:<18}{f'left out: {left_out[name]}' if name in left_out else jobs[name].status}")
    late = [name for name, job in check.jobs.items() if job.status in ("unfinished", "not run")]
    if late:
        print(f'Time ran out. For the rest: make gpu-check GPU_CHECK_FLAGS="--only {" ".join(late)}"')
    return check.exit_code()


if __name__ == "__main__":
    sys.exit(main())

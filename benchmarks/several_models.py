"""Two models behind one port: their rates alone and together, the gateway's cost, and the memory that unloading frees.

Both names serve the same checkpoint, so that their rates can be compared.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import yaml

IDLE_SECONDS = 12


@contextmanager
def serving(*arguments: str) -> Iterator[tuple[str, psutil.Process]]:
    flags = ["--port", "0", "--log_level", "error", "--no-auto-speculation"]
    command = [sys.executable, "-m", "autodeploy", "serve", *arguments, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            line = next(line for line in process.stderr if line.startswith("Serving "))
            yield line.split()[-1], psutil.Process(process.pid)
        finally:
            process.terminate()


def tokens_per_second(url: str, model: str, tokens: int) -> float:
    body = {"model": model, "prompt": [5], "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    with httpx.Client(timeout=600, trust_env=False) as client:
        start = time.perf_counter()
        client.post(f"{url}/v1/completions", json=body).raise_for_status()
        return tokens / (time.perf_counter() - start)


def resident_mib(server: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in [server, *server.children(recursive=True)]) / 2**20


def show(name: str, values: list[float]) -> None:
    print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        file = Path(folder, "models.yaml")
        file.write_text(yaml.safe_dump({"models": {"a": args.model, "b": args.model}}))
        several = serving("--models", str(file), "--idle_seconds", str(IDLE_SECONDS))
        with serving(args.model) as (plain_url, _), several as (url, server):
            print(f"MiB before loading: {resident_mib(server):.0f}")
            for name in "abab":
                print(f"seconds to a token of {name}: {1 / tokens_per_second(url, name, 1):.2f}")
            found = defaultdict(list)
            for _ in range(args.rounds):
                plain = tokens_per_second(plain_url, args.model, args.tokens)
                alone = tokens_per_second(url, "a", args.tokens)
                together = list(threads.map(lambda name: tokens_per_second(url, name, args.tokens), "ab"))
                found["tokens/s alone"].append(alone)
                found["tokens/s of each, together"] += together
                found["both together / one alone"].append(2 * min(together) / alone)
                found["alone / a server of its own"].append(alone / plain)
            for name, values in found.items():
                show(name, values)
            print(f"MiB with both loaded: {resident_mib(server):.0f}")
            while server.children():
                time.sleep(0.1)
            print(f"MiB after unloading: {resident_mib(server):.0f}")


if __name__ == "__main__":
    main()

"""Seconds from the start of a process to its first token. Usage: start.py [MODEL]. See docs/reference/performance.md.

The ways take turns, after one start each that fills the system's file cache and ours.
"""

import os
import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

ROUNDS = 9
OURS = """
import sys
from autodeploy import LLM, SamplingParams
llm = LLM(sys.argv[1], mode="graph")
llm.generate("The capital of France is", SamplingParams(max_tokens=1))
print(llm.report.mode, flush=True)
"""
THEIRS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=1)
print(repr(tokenizer.decode(tokens[0, -1])), flush=True)
"""


def first_line(script: str, model: str) -> tuple[float, str]:
    """When a script prints, and what."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", script, model], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as job:
        assert job.stdout
        line = job.stdout.readline()
        elapsed = time.perf_counter() - start
    if not line:
        sys.exit(f"This script failed:{script}")
    return elapsed, line.decode().strip()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with TemporaryDirectory() as folder:
        os.environ["AD_CACHE_DIR"], artifact = folder, f"{folder}/artifact"
        first_line(THEIRS, model)
        elapsed, mode = first_line(OURS, model)
        print(f"The first start of autodeploy, in {mode} mode, takes {elapsed:.1f} s.")
        os.environ["HF_HUB_OFFLINE"] = "1"  # The two ask the Hub different questions.
        subprocess.run(
            [sys.executable, "-m", "autodeploy", "build", model, "-o", artifact], capture_output=True, check=True
        )
        ways = {"transformers": (THEIRS, model), "the cache": (OURS, model), "an artifact": (OURS, artifact)}
        rounds = [[first_line(*way)[0] for way in ways.values()] for _ in range(ROUNDS)]
    print("| From | Seconds | Share of transformers' time |\n|---|---|---|")
    for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
        shares = [own / theirs for own, (theirs, *_) in zip(times, rounds, strict=True)]
        spread = f"{min(shares):.2f} to {max(shares):.2f}"
        print(f"| {name} | {statistics.median(times):.1f} | {statistics.median(shares):.2f} ({spread}) |")


if __name__ == "__main__":
    main(*sys.argv[1:])

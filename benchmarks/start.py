"""Seconds from the start of a process to its first token. See docs/reference/performance.md.

The ways take turns, after one start each that fills the system's file cache and ours.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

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
LLAMA_CPP = """
import os, sys
from llama_cpp import Llama
threads = len(os.sched_getaffinity(0))
llama = Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
print(repr(llama("The capital of France is", max_tokens=1)["choices"][0]["text"]), flush=True)
"""


def first_line(script: str, model: str, python: str = sys.executable) -> tuple[float, str]:
    """When a script prints, and what."""
    start = time.perf_counter()
    with subprocess.Popen([python, "-c", script, model], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        assert job.stdout
        line = job.stdout.readline()
        elapsed = time.perf_counter() - start
    if not line:
        sys.exit(f"This script failed:{script}")
    return elapsed, line.decode().strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--llama-cpp", nargs=2, metavar=("GGUF", "PYTHON"), help="the peer, in place of transformers")
    parser.add_argument("--no-artifact", action="store_true")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    ways = {"llama.cpp": (LLAMA_CPP, *args.llama_cpp)} if args.llama_cpp else {"transformers": (THEIRS, args.model)}
    (peer,) = ways
    ways["the cache"] = (OURS, args.model)
    with TemporaryDirectory() as folder:
        os.environ["AD_CACHE_DIR"] = folder
        if args.quantize:
            os.environ["AD_QUANTIZE"] = args.quantize
        elapsed, mode = first_line(OURS, args.model)
        print(f"The first start of autodeploy, in {mode} mode, takes {elapsed:.1f} s.")
        first_line(*ways[peer])
        os.environ["HF_HUB_OFFLINE"] = "1"  # The two ask the Hub different questions.
        if not args.no_artifact:
            artifact = f"{folder}/artifact"
            build = [sys.executable, "-m", "autodeploy", "build", args.model, "-o", artifact]
            subprocess.run(build, capture_output=True, check=True)
            ways["an artifact"] = (OURS, artifact)
            first_line(OURS, artifact)
        rounds = [[first_line(*way)[0] for way in ways.values()] for _ in range(args.rounds)]
    print(f"| From | Seconds | Share of the time of {peer} |\n|---|---|---|")
    for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
        shares = [own / theirs for own, (theirs, *_) in zip(times, rounds, strict=True)]
        spread = f"{min(shares):.2f} to {max(shares):.2f}"
        print(f"| {name} | {statistics.median(times):.2f} | {statistics.median(shares):.2f} ({spread}) |")


if __name__ == "__main__":
    main()

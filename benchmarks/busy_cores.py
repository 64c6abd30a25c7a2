"""Decoding beside a process that keeps one core busy: with one thread, with all, and with the kernels' own choice."""

import statistics
import subprocess
import sys
import time
from collections import defaultdict
from unittest import mock

from autodeploy import LLM, SamplingParams
from autodeploy.backends.cpu.thread_count import ThreadCount

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 256
ROUNDS = 3


def tokens_per_second(llm: LLM) -> float:
    start = time.perf_counter()
    llm.generate([5], SamplingParams(max_tokens=TOKENS, ignore_eos=True), use_tqdm=False)
    return TOKENS / (time.perf_counter() - start)


def main() -> None:
    llm = LLM(MODEL, mode="graph")
    ways = {"one thread": lambda *_: 1, "all threads": lambda *_: llm.report.threads, "adaptive": ThreadCount.update}
    rates = defaultdict(list)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            for _ in range(ROUNDS):
                for name, update in ways.items():
                    with mock.patch.object(ThreadCount, "update", update):
                        rates[name].append(tokens_per_second(llm))
        finally:
            other.kill()
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found):.0f} tokens/s ({min(found):.0f}-{max(found):.0f})")


if __name__ == "__main__":
    main()

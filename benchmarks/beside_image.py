"""Measures how much a large photo holds up the text requests beside it. See docs/reference/performance.md.

Short text requests run one after another: first alone, and then from the arrival of the photo to its first token.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy
from PIL import Image

from autodeploy import LLM, SamplingParams


def run_texts(llm: LLM, is_done: Callable[[int], bool]) -> tuple[list[float], list[float]]:
    """Returns the seconds of each request, and those between any two tokens of one."""
    totals: list[float] = []
    gaps: list[float] = []
    while not is_done(len(totals)):
        start = time.perf_counter()
        result = llm.generate_async("Once upon a time", SamplingParams(max_tokens=32, ignore_eos=True), streaming=True)
        times = [time.perf_counter() for _ in result]
        totals.append(times[-1] - start)
        gaps += numpy.diff(times).tolist()
    return totals, gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", nargs=2, type=int, default=(4000, 3000), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--num-threads", type=int)
    args = parser.parse_args()
    llm = LLM(args.model, mode="graph", num_threads=args.num_threads)
    coarse = numpy.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=numpy.uint8)
    photo = Image.fromarray(coarse).resize(args.size, Image.Resampling.BICUBIC)
    content = [{"type": "image", "image": photo}, {"type": "text", "text": "Describe it."}]
    prompt = {"messages": [{"role": "user", "content": content}]}

    run_texts(llm, lambda count: count == 1)  # It warms up.
    alone = run_texts(llm, lambda count: count == 10)
    with ThreadPoolExecutor(1) as pool:
        start = time.perf_counter()
        answer = pool.submit(llm.generate, prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        beside = run_texts(llm, lambda _: answer.done())
        answer.result()
    print(f"{llm.report.threads} threads. The photo took {time.perf_counter() - start:.1f} s.\n")
    print("| ms | Alone | Beside the photo |\n|---|---|---|")
    for name, index in (("A request", 0), ("Between two tokens", 1)):
        for statistic, percent in (("median", 50), ("99th percentile", 99), ("longest", 100)):
            cells = [f"{1000 * numpy.percentile(run[index], percent):.1f}" for run in (alone, beside)]
            print(f"| {name}, {statistic} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

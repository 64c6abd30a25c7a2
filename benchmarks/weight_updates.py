"""Seconds for an update of all weights, beside the starts that it replaces. See docs/reference/performance.md.

Each figure includes the first token afterwards. The ways take turns, after a start that fills the caches.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory

from start import OURS, first_line

# A program that has imported the factories may have registered its own, so it does not start from a snapshot.
WITHOUT_SNAPSHOT = "import autodeploy.factories\n" + OURS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cache-dir", help="a compile cache to use, in place of a new one")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        os.environ["AD_CACHE_DIR"] = args.cache_dir or folder
        first_line(OURS, args.model)
        os.environ["HF_HUB_OFFLINE"] = "1"
        measure(args.model, args.rounds)


def measure(model: str, num_rounds: int) -> None:
    from autodeploy import LLM, SamplingParams

    def until_first_token(work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        llm.generate("The capital of France is", SamplingParams(max_tokens=1), use_tqdm=False)
        return time.perf_counter() - start

    llm = LLM(model, mode="graph")
    from transformers import AutoModelForCausalLM

    stored = {name: x.detach().clone() for name, x in AutoModelForCausalLM.from_pretrained(model).named_parameters()}
    masters = {name: tensor.float() for name, tensor in stored.items()}
    seconds = until_first_token(lambda: llm.update_weights(stored))
    print(f"After a start from {', '.join(llm.report.seconds)}, the first update takes {seconds:.2f} s.")
    ways = {
        "A start from the snapshot": lambda: first_line(OURS, model)[0],
        "A start from the compile cache": lambda: first_line(WITHOUT_SNAPSHOT, model)[0],
        "An update in the checkpoint's type": lambda: until_first_token(lambda: llm.update_weights(stored)),
        "An update from float32": lambda: until_first_token(lambda: llm.update_weights(masters)),
    }
    llm.update_weights(masters)
    rounds = [[way() for way in ways.values()] for _ in range(num_rounds)]
    print("| | Seconds | Share of a start from the snapshot | Of one from the compile cache |\n|---|---|---|---|")
    for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
        shares = [[own / row[start] for own, row in zip(times, rounds, strict=True)] for start in (0, 1)]
        cells = [f"{statistics.median(x):.2f} ({min(x):.2f}–{max(x):.2f})" for x in (times, *shares)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

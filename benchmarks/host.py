"""What Python costs beside the CPU kernels: its share of a step, sampling, and growth with the load.

usage: host.py [QUANTIZE]

Host time is a run's whole time, less that inside the native calls. Python's full garbage collections walk all that
PyTorch has imported, and only a long run meets one, so their part is also given apart.
"""

import gc
import random
import statistics
import sys
import time
import tracemalloc
from typing import Any

from autodeploy import LLM, SamplingParams
from autodeploy.backends.cpu.library import Library

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Meter:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.native = 0.0
        replay = Library.replay

        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            replay(*arguments)
            self.native += time.perf_counter() - start

        setattr(Library, "replay", timed)  # noqa: B010
        self.collecting = 0.0
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 2:
            self.collecting += time.perf_counter() * (1 if phase == "stop" else -1)

    def run(self, requests: int, tokens_in: int, tokens_out: int, **sampling: Any) -> tuple[float, float]:
        """The whole time and the host's."""
        prompts = [[random.randrange(100, 40000) for _ in range(tokens_in)] for _ in range(requests)]
        self.native = 0.0
        self.collecting = 0.0
        start = time.perf_counter()
        self.llm.generate(prompts, SamplingParams(max_tokens=tokens_out, ignore_eos=True, **sampling), use_tqdm=False)
        whole = time.perf_counter() - start
        return whole, whole - self.native

    def per_token(self, requests: int, tokens_out: int) -> str:
        host = self.run(requests, 4, tokens_out)[1]
        collecting = self.collecting
        tokens = requests * tokens_out
        tracemalloc.start()
        self.run(requests, 4, tokens_out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return (
            f"{1e6 * host / tokens:.0f} us ({1e6 * collecting / tokens:.0f} collecting) and {peak / tokens:.0f} bytes"
        )


def main(quantize: Any = None) -> None:
    meter = Meter(LLM(MODEL, max_batch_size=32, max_seq_len=2048, quantize=quantize))
    meter.run(32, 16, 4)
    shares = [host / whole for whole, host in (meter.run(1, 1, 256) for _ in range(5))]
    print(f"The host's share of decoding one request: {statistics.median(shares):.1%}")
    costs = [meter.run(32, 1, 16, temperature=0.8, top_p=0.9)[0] / meter.run(32, 1, 16)[0] - 1 for _ in range(21)]
    print(f"Temperature and top-p over greedy, in the decode steps of 32 requests: {statistics.median(costs):+.1%}")
    for name, options in (
        ("penalties", {"repetition_penalty": 1.1, "presence_penalty": 0.5}),
        ("logprobs=5", {"logprobs": 5}),
    ):
        extra = [1e3 * (meter.run(32, 16, 16, **options)[1] - meter.run(32, 16, 16)[1]) / 16 for _ in range(7)]
        spread = f"{min(extra):.2f} to {max(extra):.2f}"
        print(f"Host time of {name} over greedy, for a step of 32: {statistics.median(extra):.2f} ms ({spread})")
    for requests, tokens_out in ((160, 4), (1600, 4), (1, 150), (1, 1500)):
        print(f"Host time and memory per token, {requests} x {tokens_out}: {meter.per_token(requests, tokens_out)}")


if __name__ == "__main__":
    main(*sys.argv[1:])

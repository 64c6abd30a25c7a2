"""autodeploy bench"""

import argparse
import json
import random
import statistics
import time

from autodeploy.args import LlmArgs
from autodeploy.cli import options
from autodeploy.errors import OptionError
from autodeploy.llm import LLM
from autodeploy.sampling_params import SamplingParams

WORKLOADS = {"decode": (1, 128, 128), "prefill": (1, 512, 1), "batch": (32, 128, 128)}  # Requests, tokens in and out.


def run(args: argparse.Namespace) -> int:
    workloads = {"custom": tuple(args.workload)} if args.workload else WORKLOADS
    figures, given = {}, options.engine_options(args)
    is_text = LlmArgs(**given).create_factory().init_processor() is None  # Otherwise pictures can decide the mode.
    given.setdefault("skip_tokenizer_init", is_text)
    with LLM(**given) as llm:
        if (
            longest := max(tokens_in + tokens_out for _, tokens_in, tokens_out in workloads.values())
        ) > llm.report.max_seq_len:
            raise OptionError(
                f"This needs {longest} tokens, and max_seq_len is {llm.report.max_seq_len}. Give a shorter --workload."
            )
        seconds(llm, 2, 1, 1)
        for name, (requests, tokens_in, tokens_out) in workloads.items():
            elapsed = statistics.median(seconds(llm, requests, tokens_in, tokens_out) for _ in range(args.repeats))
            rate = requests * (tokens_in if tokens_out == 1 else tokens_out) / elapsed
            figures[name] = {
                "requests": requests,
                "in": tokens_in,
                "out": tokens_out,
                "seconds": elapsed,
                "tokens_per_s": rate,
            }
    if args.json:
        print(json.dumps(figures, indent=2))
        return 0
    print(f"{'workload':<10}{'requests':>10}{'in':>8}{'out':>8}{'seconds':>10}{'tokens/s':>12}")
    for name, row in figures.items():
        print(f"{name:<10}", "{:>10}{:>8}{:>8}{:>10.3f}{:>12.1f}".format(*row.values()), sep="")
    print("Tokens out are counted, or tokens in where only one comes out. The time is that of the whole requests.")
    return 0


def seconds(llm: LLM, requests: int, tokens_in: int, tokens_out: int) -> float:
    """Fresh random prompts, so that the prefix cache does not help."""
    prompts = [random.choices(range(llm.report.vocab_size), k=tokens_in) for _ in range(requests)]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=tokens_out, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - start

"""`autodeploy bench`: measures latency and throughput at several levels of concurrency."""

import argparse
import json
import logging
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

from autodeploy.cli import options
from autodeploy.cli.bench_plot import Plot
from autodeploy.config.llm_args import LlmArgs
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.core.report import Report
from autodeploy.errors import OptionError
from autodeploy.llm import LLM

logger = logging.getLogger(__name__)


_COLUMNS = {
    "concurrency": "concurrency",
    "ttft_ms": "first token, ms",
    "ttft_max_ms": "slowest",
    "tpot_ms": "per token, ms",
    "tpot_max_ms": "slowest",
    "tokens_in_per_s": "tokens/s in",
    "tokens_out_per_s": "tokens/s out",
}


@dataclass
class Round:
    """The timings of requests that were sent together."""

    seconds: float
    metrics: list[dict[str, float]]  # By request.


def run(args: argparse.Namespace) -> int:
    """Prints a row for each level of concurrency as it is measured, or all of them as JSON at the end."""
    plot = None if args.plot is None else Plot(args.plot)
    tokens_in, tokens_out = args.tokens
    levels = sorted(set(args.concurrency))
    rows = []
    given = options.engine_options(args)
    is_text = LlmArgs(**given).create_factory().init_processor() is None  # Otherwise images can decide the mode.
    given.setdefault("skip_tokenizer_init", is_text)
    with LLM(**given) as llm:
        _check_sizes(llm, levels[-1], tokens_in + tokens_out)
        title = _title(llm.report, tokens_in, tokens_out)
        if not args.json:
            print(title, _line(_COLUMNS), sep="\n", flush=True)
        run_round(llm, 2, tokens_in, min(2, tokens_out))  # To warm up.
        for level in levels:
            rounds = [run_round(llm, level, tokens_in, tokens_out) for _ in range(args.repeats)]
            rows.append(summary(rounds, tokens_in, tokens_out))
            if not args.json:
                print(_line(rows[-1]), flush=True)
    if args.json:
        setup = {name: getattr(llm.report, name) for name in ("model", "mode", "backend", "kernels", "threads")}
        workload = {"tokens_in": tokens_in, "tokens_out": tokens_out, "repeats": args.repeats}
        print(json.dumps(setup | {"weights": _weights(llm.report)} | workload | {"sweep": rows}, indent=2), flush=True)
    if plot:
        plot.save(title, rows)
    return 0


def run_round(llm: LLM, requests: int, tokens_in: int, tokens_out: int) -> Round:
    """Sends requests together and times them. The prompts are random, so that the prefix cache does not help."""
    prompts = [random.choices(range(llm.report.vocab_size), k=tokens_in) for _ in range(requests)]
    params = SamplingParams(max_tokens=tokens_out, ignore_eos=True, return_perf_metrics=True)
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    return Round(time.perf_counter() - start, [result.metrics_dict for result in results])


def seconds(llm: LLM, requests: int, tokens_in: int, tokens_out: int) -> float:
    """Returns how long the LLM takes for so many random requests, sent together.

    Args:
        llm: The model to measure.
        requests: The number of requests.
        tokens_in: The length of each prompt.
        tokens_out: The length of each answer.
    """
    return run_round(llm, requests, tokens_in, tokens_out).seconds


def summary(rounds: list[Round], tokens_in: int, tokens_out: int) -> dict[str, Any]:
    """Returns one row of the table. Latencies are over all requests, and rates are those of the median round."""
    concurrency = len(rounds[0].metrics)
    elapsed = statistics.median(each.seconds for each in rounds)
    row: dict[str, Any] = {"concurrency": concurrency, "seconds": elapsed}
    for name in ("ttft", "tpot"):  # An answer of one token has no tpot.
        times = [1000 * metrics[name] for each in rounds for metrics in each.metrics if name in metrics]
        row[f"{name}_ms"] = statistics.median(times) if times else None
        row[f"{name}_max_ms"] = max(times, default=None)
    rate = concurrency / elapsed
    return row | {"tokens_in_per_s": rate * tokens_in, "tokens_out_per_s": rate * tokens_out}


def _check_sizes(llm: LLM, concurrency: int, length: int) -> None:
    if length > llm.report.max_seq_len:
        raise OptionError(f"This needs {length} tokens, and max_seq_len is {llm.report.max_seq_len}. Lower --tokens.")
    at_once = llm.report.max_batch_size * llm.args.data_parallel_size
    if concurrency > at_once:
        logger.warning("Only %d requests run at once, and the rest wait. Raise --max-batch-size for more.", at_once)


def _weights(report: Report) -> str:
    return report.quantization or report.weight_dtype


def _title(report: Report, tokens_in: int, tokens_out: int) -> str:
    device = report.backend
    if report.backend == "cpu":
        device = f"{report.threads} threads of {report.kernels}"
    return f"{report.model}, {_weights(report)}, {device}: {tokens_in} tokens in, {tokens_out} out"


def _line(row: dict[str, Any]) -> str:
    def cell(value: Any) -> str:
        if value is None:
            return "-"
        if isinstance(value, float):
            return f"{value:.1f}"
        return str(value)

    return "   ".join(cell(row[name]).rjust(len(heading)) for name, heading in _COLUMNS.items())

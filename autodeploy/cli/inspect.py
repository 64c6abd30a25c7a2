"""`autodeploy inspect`: shows the report, one layer before and after the passes, and the time that each op takes."""

import argparse
import json
import statistics
from contextlib import closing
from dataclasses import asdict

import torch

from autodeploy.cli import options
from autodeploy.core.step_input import StepInput
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.executor.startup import read_options, start_ranks
from autodeploy.loader.inputs import open_inputs
from autodeploy.loader.opening import check_before_download


def run(args: argparse.Namespace) -> int:
    """Loads the model without starting an engine, and profiles one prefill step and one decode step."""
    with closing(start_ranks(*read_options(options.engine_options(args)))) as ranks:
        check_before_download(ranks.args)
        factory = ranks.args.create_factory()
        factory.prefetch_checkpoint()
        # Images can decide the mode. A text model needs no tokenizer here.
        _, _, example = open_inputs(ranks.args, factory) if factory.init_processor() else (None, None, None)
        loaded_model = ranks.load_model(factory, example)
        report = loaded_model.report
        length = min(128, report.max_seq_len - 1, loaded_model.budget.tokens)
        with closing(loaded_model.program):
            times = _time_ops(loaded_model, {"prefill": range(length), "decode": range(length, length + 1)})
    if args.json:
        print(json.dumps(asdict(report) | {"prefill_tokens": length, "op_milliseconds": times}, indent=2))
        return 0
    print(report)
    if report.mode == "graph":
        print("\nOne layer as captured, from its attention to the next:", *report.layer_before, sep="\n")
        print("\nThe same after the passes:", *report.layer_after, sep="\n")
    _print_times(times["prefill"], times["decode"], length)
    return 0


def _print_times(prefill: dict[str, float], decode: dict[str, float], num_prefill_tokens: int) -> None:
    prefill_heading = f"prefill of {num_prefill_tokens}"
    print(f"\n{'Milliseconds per step':<32}{prefill_heading:>16}{'decode':>12}")
    for op in sorted(decode, key=lambda op: -decode[op]):
        print(f"{op:<32}{prefill[op]:>16.3f}{decode[op]:>12.3f}")
    print(f"{'total':<32}{sum(prefill.values()):>16.3f}{sum(decode.values()):>12.3f}")


def _time_ops(loaded_model: LoadedModel, spans: dict[str, range]) -> dict[str, dict[str, float]]:
    """Returns, for each named span of positions, the median milliseconds of each op in a step over that span.

    The steps run in turn, since each goes on from the state that the one before has left.
    """

    def profile(span: range) -> dict[str, float]:
        step = StepInput(loaded_model.config.cache.block_size)
        step.add([0] * len(span), span.start, range(span[-1] // step.block_size + 1), 1, loaded_model.position_axes)
        return loaded_model.program.profile(step)

    with torch.no_grad():
        runs = [{name: profile(span) for name, span in spans.items()} for _ in range(5)]
    medians = {}
    for name in spans:
        profiles = [run[name] for run in runs]
        medians[name] = {op: 1000 * statistics.median(seconds[op] for seconds in profiles) for op in profiles[0]}
    return medians

"""autodeploy inspect"""

import argparse
import json
import statistics
from contextlib import closing
from dataclasses import asdict

import torch

from autodeploy.cli import options
from autodeploy.core.step_input import StepInput
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.llm import open_inputs, start_ranks


def run(args: argparse.Namespace) -> int:
    with closing(start_ranks(options.engine_options(args))) as ranks:
        factory = ranks.args.create_factory()
        factory.prefetch_checkpoint()
        # Images can decide the mode. A text model needs no tokenizer here.
        _, _, example = open_inputs(ranks.args, factory) if factory.init_processor() else (None, None, None)
        loaded_model = ranks.deploy(factory, example)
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
    print(f"\n{'Milliseconds per step':<32}{f'prefill of {length}':>16}{'decode':>12}")
    for op in sorted(times["decode"], key=lambda op: -times["decode"][op]):
        print(f"{op:<32}{times['prefill'][op]:>16.3f}{times['decode'][op]:>12.3f}")
    print(f"{'total':<32}{sum(times['prefill'].values()):>16.3f}{sum(times['decode'].values()):>12.3f}")
    return 0


def _time_ops(loaded_model: LoadedModel, spans: dict[str, range]) -> dict[str, dict[str, float]]:
    """The steps run in turn, since each goes on from the state that the one before has left."""

    def profile(span: range) -> dict[str, float]:
        step = StepInput(loaded_model.config.cache.block_size)
        step.add([0] * len(span), span.start, range(span[-1] // step.block_size + 1), 1, loaded_model.position_axes)
        return loaded_model.program.profile(step)

    with torch.no_grad():
        runs = [{name: profile(span) for name, span in spans.items()} for _ in range(5)]
    return {
        name: {op: 1000 * statistics.median(run[name][op] for run in runs) for op in runs[0][name]} for name in spans
    }

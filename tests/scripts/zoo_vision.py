"""Deploys a tiny checkpoint of each image-text type in transformers, and compares its answers with the reference.

With no types it runs them all and rewrites the table in docs/getting-started/vision-models.md.
"""

import argparse
import logging
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from autodeploy import LLM
from autodeploy.errors import DeploymentError, RequestError, describe
from autodeploy.utils import resources
from tests.scripts import zoo
from tests.support import tiny, zoo_vision_models
from tests.support.paths import ROOT

PAGE = ROOT / "docs/getting-started/vision-models.md"
NOT_RUN = ("not built", "out of scope")


@dataclass
class Result(zoo.Result):
    """Its mode may also be "out of scope", or "refused" if the engine says that it cannot take the type's images."""

    encoder: str = ""  # Where the vision encoder runs, in graph mode.

    @property
    def how(self):
        return self.mode

    @property
    def notes(self):
        return self.reason or ""

    def __str__(self):
        return f"{super().__str__()} {self.encoder}"


def encoder_of(report):
    if report.mode != "graph":
        return ""
    if not report.vision_kernels:
        return "PyTorch"
    return "kernels" if report.vision_kernels["attentions"] else "kernels, but for attention"


def check(model_type, folder, cases, **options):
    """Two prompts with an image and one without, in one batch and in chunks that cut through the images."""
    params = {"max_tokens": zoo_vision_models.NEW_TOKENS, "logprobs": 20}
    try:
        with LLM(folder, max_num_tokens=29, max_batch_size=4, **options) as llm:
            answers = tiny.generate(llm, [zoo_vision_models.PROMPTS[case["number"]] for case in cases], **params)
    except (DeploymentError, RequestError) as error:
        return Result(model_type, "refused", reason=str(error).replace(str(folder), model_type))
    report = llm.report
    error, fault = zoo.compare(cases, answers)
    if [answer.prompt_token_ids for answer in answers] != [case["prompt"] for case in cases]:
        fault = "a prompt has other tokens than the processor's"
    reason = report.fallback_reason or report.vision_fallback_reason
    return Result(model_type, report.mode, fault, error, reason, encoder=encoder_of(report))


def _work(model_type, options, pipe):
    if model_type in zoo_vision_models.EXCLUDED:
        return pipe.send(Result(model_type, "out of scope", reason=zoo_vision_models.EXCLUDED[model_type]))
    folder = options.folder / model_type
    try:
        cases = zoo_vision_models.build(model_type, folder)
    except Exception as error:
        return pipe.send(Result(model_type, "not built", reason=describe(error).replace(str(folder), model_type)))
    try:
        return pipe.send(check(model_type, folder, cases, num_threads=1, mode=options.mode, device=options.device))
    except Exception as error:
        return pipe.send(Result(model_type, fault=describe(error)))


def summary(results):
    run = [result for result in results if result.mode not in NOT_RUN]
    right = [result for result in run if not result.fault and result.mode != "refused"]
    in_graph = [result for result in right if result.mode == "graph"]
    counts = [sum(result.mode == mode for result in results) for mode in NOT_RUN]
    return (
        f"Of {len(results)} types, {counts[1]} are out of scope and {counts[0]} could not be built. Of the other"
        f" {len(run)}, {len(right)} match the reference.\n{len(in_graph)} do so in graph mode,"
        f" {sum(result.encoder.startswith('kernels') for result in in_graph)} of them with the encoder on our kernels."
    )


def write_table(path, results):
    """Replaces what stands between the markers."""
    versions = f"Measured with transformers {transformers.__version__} and torch {torch.__version__}."
    lines = [zoo.BEGIN, "", summary(results), versions, ""]
    lines += ["| Type | Mode | Encoder | Largest logprob error | Why not |", "|---|---|---|---|---|"]
    for result in sorted(results, key=lambda result: result.model_type):
        error = "" if result.error is None else f"{result.error:.0e}"
        if result.fault:
            error = "no answer" if result.mode == "none" else "wrong"
        notes = re.sub(r"[|<>\[\]]", r"\\\g<0>", " ".join((result.fault or result.notes).split())[:160])
        cells = [f"`{result.model_type}`", result.mode, getattr(result, "encoder", ""), error, notes]
        lines.append(f"| {' | '.join(cells)} |")
    before, _, rest = path.read_text().partition(zoo.BEGIN)
    path.write_text(before + "\n".join([*lines, "", zoo.END]) + rest.partition(zoo.END)[2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types, or regular expressions that match whole names")
    kept = ROOT / ".zoo_cache" / transformers.__version__ / "vision"
    parser.add_argument("--folder", type=Path, default=kept, help="where checkpoints and references are kept")
    parser.add_argument("--mode", default="auto", choices=["auto", "graph", "transformers"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=resources.usable_threads())
    options = parser.parse_args()
    chosen = [name for name in zoo_vision_models.model_types() if re.fullmatch("|".join(options.types) or ".*", name)]
    if not chosen:
        parser.error(f"no image-text type matches {', '.join(options.types)}")
    transformers.logging.disable_progress_bar()
    logging.disable(logging.CRITICAL)
    zoo.warm_up(options.folder)
    results = []
    for result in zoo.run_forked(chosen, options, _work):
        results.append(result)
        print(result, flush=True)
    print(summary(results))
    if not options.types and options.mode == "auto" and options.device == "cpu":
        write_table(PAGE, results)
    if faults := zoo.faults_of(results, is_whole=False):
        sys.exit(f"Failed: {'; '.join(faults)}.")


if __name__ == "__main__":
    main()

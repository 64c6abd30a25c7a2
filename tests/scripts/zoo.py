"""Deploys a tiny checkpoint of each decoder-only model type in transformers, and compares it with the reference.

With no types it runs them all. It rewrites their rows of the table in docs/getting-started/models.md.
"""

import argparse
import gc
import logging
import multiprocessing
import re
import resource
import sys
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

import torch
import transformers

from autodeploy import LLM
from autodeploy.errors import describe
from autodeploy.utils import resources
from tests.support import tiny, zoo_models
from tests.support.paths import ROOT

BEGIN, END = "<!-- zoo: begin -->", "<!-- zoo: end -->"
TOLERANCE, NEEDED_ON_KERNELS, TIMEOUT_S, MAX_BYTES = 1e-3, 150, 300, 12 << 30
# The ops that multiply matrices, attend or scan: ATen's, and the canonical ones where they are left to PyTorch.
PRODUCT = re.compile(r"matmul|mm\b|mv\b|dot\b|inner|linear|einsum|conv(?!ert)|attention|scan")


@dataclass
class Result:
    model_type: str
    mode: str = "none"  # Or "not built", where transformers gives no reference.
    fault: str | None = None
    error: float | None = None  # The largest of any logprob.
    reason: str | None = None  # Why it fell back, or was not built.
    pytorch_ops: dict[str, int] = field(default_factory=dict)
    on_kernels: bool = False  # All its matmuls and attention.
    uses_module_cache: bool = False

    @property
    def how(self):
        if self.mode == "transformers" and not self.uses_module_cache:
            return "transformers, no cache"
        return "graph, matmuls in PyTorch" if self.mode == "graph" and not self.on_kernels else self.mode

    @property
    def notes(self):
        return self.reason or ", ".join(sorted({name.removeprefix("aten.").split(".")[0] for name in self.pytorch_ops}))

    def __str__(self):
        verdict = "WRONG" if self.fault else "-" if self.error is None else f"ok {self.error:.0e}"
        return f"{self.model_type:<24}{verdict:<10}{self.how:<28}{'; '.join(filter(None, [self.fault, self.notes]))}"


def compare(cases, answers):
    """The largest error of the reported logprobs, and what is wrong, if anything."""
    errors = []
    for case, answer in zip(cases, answers, strict=True):
        output, where = answer.outputs[0], f"after the prompt of {len(case['prompt'])}"
        if output.token_ids != case["tokens"]:
            return None, f"{output.token_ids} {where}, not {case['tokens']}"
        rows = zip(case["logprobs"], output.logprobs, strict=True)
        errors.append(
            float(torch.stack([p.logprob - row[t] for row, step in rows for t, p in step.items()]).abs().max())
        )
        if not errors[-1] <= TOLERANCE:
            return errors[-1], f"logprobs are off by {errors[-1]:.2g} {where}"
    return max(errors), None


def check(model_type, folder, cases, **options):
    """All prompts in one batch, in chunks that straddle pages. Then the longest again, over used pages and states."""
    params = {"max_tokens": zoo_models.NEW_TOKENS, "logprobs": 20}
    with LLM(folder, skip_tokenizer_init=True, max_num_tokens=29, **options) as llm:
        answers = tiny.generate(llm, [case["prompt"] for case in cases], **params)
        answers += tiny.generate(llm, [cases[-1]["prompt"]], **params)
    report, (error, fault) = llm.report, compare([*cases, cases[-1]], answers)
    on_kernels = report.kernels != "pytorch" and not any(map(PRODUCT.search, report.pytorch_ops))
    details = report.fallback_reason, report.pytorch_ops, on_kernels, report.uses_module_cache
    return Result(model_type, report.mode, fault, error, *details)


def _work(model_type, options, pipe):
    folder, limits = options.folder / model_type, resource.getrlimit(resource.RLIMIT_DATA)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, limits[1]))  # A size that was not shrunk must fail fast.
        cases = zoo_models.build(model_type, folder)
    except Exception as error:
        return pipe.send(Result(model_type, "not built", reason=describe(error)))
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    try:
        chosen = {"mode": options.mode, "device": options.device, "world_size": options.ranks}
        return pipe.send(check(model_type, folder, cases, num_threads=1, **chosen))
    except Exception as error:
        if options.verbose:
            traceback.print_exc()
        return pipe.send(Result(model_type, fault=describe(error)))


def run_forked(model_types, options, work=_work):
    """Yields the results as they come. Each type has a process of its own, so a crash or a hang costs only that one."""
    context, waiting, running = multiprocessing.get_context("fork"), model_types[::-1], {}
    while waiting or running:
        while waiting and len(running) < options.workers:
            name, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
            (process := context.Process(target=work, args=(name, options, theirs))).start()
            theirs.close()
            running[ours] = name, process, time.monotonic() + TIMEOUT_S
        ready = wait(running, timeout=5)
        for pipe in [pipe for pipe in running if pipe in ready or running[pipe][2] < time.monotonic()]:
            name, process, _ = running.pop(pipe)
            try:
                result = pipe.recv() if pipe in ready else Result(name, fault=f"took over {TIMEOUT_S} s")
            except EOFError:
                result = Result(name, fault="the process crashed")
            process.kill()
            process.join()
            yield result


def warm_up(folder):
    """Pays once, before forking, for what the first deployment of a process imports and computes."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    check("llama", folder / "llama", zoo_models.build("llama", folder / "llama"), device="cpu", num_threads=1)
    gc.collect()
    gc.freeze()


def summary(results):
    built = [result for result in results if result.mode != "not built"]
    right = [result for result in built if not result.fault]
    return (
        f"Of {len(built)} types, {len(right)} match the reference. {sum(r.mode == 'graph' for r in right)} do so in"
        f" graph mode, {sum(r.on_kernels for r in right)} of them with all matmuls and attention on our kernels."
    )


def faults_of(results, is_whole):
    faults = [f"{result.model_type} is wrong" for result in results if result.fault]
    if is_whole and sum(result.on_kernels and not result.fault for result in results) < NEEDED_ON_KERNELS:
        faults.append(f"fewer than {NEEDED_ON_KERNELS} types run in graph mode on our kernels")
    if all(result.mode == "not built" for result in results):
        faults.append("no type was built")
    return faults


def read_table(path):
    """The results that `write_table` has written, as far as the table holds them."""
    table = path.read_text().partition(BEGIN)[2].partition(END)[0]
    results = []
    for name, how, error, escaped in re.findall(r"^\| `(.+?)` \| (.+?) \| (\S*) \| (.*) \|$", table, re.MULTILINE):
        notes = re.sub(r"\\([|<>])", r"\1", escaped)
        result = Result(name, how.partition(",")[0], reason=notes, on_kernels=how == "graph")
        result.uses_module_cache = how == "transformers"
        if error == "wrong":
            result.fault = notes
        elif error:
            result.error = float(error)
        results.append(result)
    return results


def write_table(path, results):
    """Replaces what stands between the markers."""
    versions = f"Measured with transformers {transformers.__version__} and torch {torch.__version__}."
    lines = [BEGIN, "", summary(results), versions, ""]
    lines += [
        "| Type | Mode | Largest logprob error | Ops left to PyTorch, or why there is no graph |",
        "|---|---|---|---|",
    ]
    for result in sorted(results, key=lambda result: result.model_type):
        error = "wrong" if result.fault else "" if result.error is None else f"{result.error:.0e}"
        notes = re.sub(r"[|<>]", r"\\\g<0>", (result.fault or result.notes)[:160])
        lines.append(f"| `{result.model_type}` | {result.how} | {error} | {notes} |")
    before, _, rest = (path.read_text() if path.exists() else "# Models\n\n").partition(BEGIN)
    path.write_text(before + "\n".join([*lines, "", END]) + (rest.partition(END)[2] or "\n"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types, or regular expressions that match whole names")
    kept = ROOT / ".zoo_cache" / transformers.__version__
    parser.add_argument("--folder", type=Path, default=kept, help="where checkpoints and references are kept")
    parser.add_argument("--mode", default="auto", choices=["auto", "graph", "transformers"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ranks", type=int, default=1, help="split each model over so many processes")
    parser.add_argument("--workers", type=int, default=resources.usable_threads())
    parser.add_argument("--verbose", action="store_true", help="print logs and tracebacks")
    options, known = parser.parse_args(), zoo_models.model_types()
    if unknown := [pattern for pattern in options.types if not any(re.fullmatch(pattern, name) for name in known)]:
        parser.error(f"no decoder-only model type matches {', '.join(unknown)}")
    chosen = [name for name in known if re.fullmatch("|".join(options.types) or ".*", name)]
    transformers.logging.disable_progress_bar()
    logging.disable(logging.CRITICAL)
    warm_up(options.folder)
    if options.verbose:
        logging.disable(logging.NOTSET)
        logging.basicConfig()
        logging.getLogger("autodeploy").setLevel(logging.DEBUG)
    results = []
    for result in run_forked(chosen, options):
        results.append(result)
        print(result, flush=True)
    print(summary(results))
    is_default = options.mode == "auto" and options.ranks == 1
    is_whole = is_default and not options.types
    if is_default and options.device == "cpu":
        page = ROOT / "docs/getting-started/models.md"
        kept = [] if is_whole else [result for result in read_table(page) if result.model_type not in chosen]
        write_table(page, kept + results)
    if faults := faults_of(results, is_whole):
        sys.exit(f"Failed: {'; '.join(faults)}.")


if __name__ == "__main__":
    main()

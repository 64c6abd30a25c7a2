"""Decides whether a program's logits for some steps are the model's own.

With float32 between its ops, a program is compared with the reference directly. In a GPU's narrow dtypes, that would
take a tolerance too loose to show much. There the plan is first verified in float32, and then the kernels are compared
with that run.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from autodeploy.backends.program import Observer, Program
from autodeploy.core.report import Report
from autodeploy.core.step_input import StepInput
from autodeploy.factories.model_source import ModelSource
from autodeploy.graph import probe
from autodeploy.loader.verification import rounding
from autodeploy.loader.verification.moe_routing import check_share_of_ties, verify_with_ties
from autodeploy.ops.lora import Adapter
from autodeploy.worker.group_baselines import GroupBaselines

ADAPTER_SLOT = 1  # Where verification puts its LoRA adapter.
_NUM_PERTURBED_RUNS = 4


class LogitsVerifier:
    """Compares the logits of a program in graph mode with those of the model's own code."""

    def __init__(self, program: Program, baselines: GroupBaselines | None, source: ModelSource, report: Report) -> None:
        self._program = program
        self._baselines = baselines
        self._source = source
        self._report = report

    def check(
        self,
        steps: list[StepInput],
        expected: Tensor,
        run_reference: Callable[[], Tensor],
        adapter: Adapter | None = None,
        float32_steps: list[StepInput] | None = None,
    ) -> float:
        """Runs the steps, and returns the largest error of any logprob.

        Args:
            steps: What to run.
            expected: The logits of the model's own code for those steps.
            run_reference: Computes `expected` again, which a near tie between experts calls for.
            adapter: The LoRA adapter that the steps use, in `ADAPTER_SLOT`.
            float32_steps: The same steps with an image's features unrounded, if they hold an image.

        Raises:
            DeploymentError: The error is too large.
        """
        if adapter:
            self._program.set_adapter(ADAPTER_SLOT, adapter)
        if self._baselines:
            return self._check_in_two_parts(steps, float32_steps or steps, expected, run_reference, adapter)
        return self._check_directly(steps, expected, run_reference)

    def _check_directly(self, steps: list[StepInput], expected: Tensor, run_reference: Callable[[], Tensor]) -> float:
        precision = self._program.precision

        def run(observer: Observer | None) -> Tensor:
            return probe.run_steps(steps, partial(self._program.forward, exact=True, observer=observer))

        def check(expected: Tensor, observer: Observer | None) -> float:
            perturbed = (run(rounding.perturbation(precision, seed)) for seed in range(_NUM_PERTURBED_RUNS))
            return rounding.compare_directly(run(observer), expected, perturbed, precision)

        return verify_with_ties(check, expected, run_reference, precision, self._source)

    def _check_in_two_parts(
        self,
        steps: list[StepInput],
        float32_steps: list[StepInput],
        expected: Tensor,
        run_reference: Callable[[], Tensor],
        adapter: Adapter | None,
    ) -> float:
        program = self._program
        report = self._report
        baselines = self._baselines
        assert baselines
        # The baselines of a mixture of experts replay the program's routing, so that only rounding sets them apart.
        replays = baselines.own.has_experts
        if replays:
            baselines.record_choices(steps)
        exact = baselines.run(float32_steps, adapter, replays)
        replay = baselines.own.replay
        run_rounded = cache(partial(baselines.run, steps, adapter, replays))
        precision = torch.float32 if baselines.is_exact() else program.precision

        def check_plan(expected: Tensor, observer: Observer | None) -> float:
            logits = exact
            if replays:  # Again, with its own routing.
                logits = baselines.run(float32_steps, adapter, observer=observer)
            if precision != torch.float32:
                return probe.compare(logits, expected, precision)
            rounding_errors = (rounding.max_errors(run_rounded(scale), exact) for scale in rounding.SCALES)
            return rounding.compare_float32(logits, expected, rounding_errors)

        # Part one: the plan in float32 against the model's own code.
        plan_error = verify_with_ties(check_plan, expected, run_reference, precision, self._source)
        report.float32_logprob_error = max(report.float32_logprob_error or 0, plan_error)

        # Part two: the kernels against the plan in float32.
        check_share_of_ties(replay.num_differing, replay.num_choices, program.precision)
        logits = probe.run_steps(steps, partial(program.forward, exact=True))
        errors = rounding.compare(logits, exact, map(run_rounded, rounding.SCALES), program.precision)
        baselines.own.check_rope_angles()
        report.relative_kl = max(report.relative_kl or 0, errors.relative_kl)
        return errors.max_logprob_error

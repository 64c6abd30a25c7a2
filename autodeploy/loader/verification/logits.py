"""Decides whether a program's logits for some steps are the model's own.

With float32 between its ops, a program is compared with the reference directly. In a GPU's narrow types, that takes a
limit too loose to prove much. There the plan is proved in float32, and then the kernels are held to that run.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from autodeploy.backends.program import Observer, Program
from autodeploy.core.report import Report
from autodeploy.core.step_input import StepInput
from autodeploy.factories.weight_source import WeightSource
from autodeploy.graph import probe
from autodeploy.loader.verification import rounding
from autodeploy.loader.verification.moe_routing import check_share_of_ties, verify_with_ties
from autodeploy.ops.lora import Adapter
from autodeploy.worker.tp_group import TensorParallelGroup


class LogitsVerifier:
    def __init__(self, program: Program, tp_group: TensorParallelGroup, source: WeightSource, report: Report) -> None:
        self.program = program
        self._tp_group = tp_group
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
        """The largest error of any logprob. `float32_steps` are the same steps with an image's features unrounded."""
        program = self.program
        if adapter:
            program.set_adapter(1, adapter)
        if not self._tp_group.baselines:

            def check(expected: Tensor, observer: Observer | None) -> float:
                logits = probe.run_steps(steps, partial(program.forward, exact=True, observer=observer))
                return probe.compare(logits, expected, program.precision)

            return verify_with_ties(check, expected, run_reference, program.precision, self._source)

        errors = self._check_in_two_parts(steps, float32_steps or steps, expected, run_reference, adapter)
        self._report.relative_kl = max(self._report.relative_kl or 0, errors.relative_kl)
        return errors.max_logprob_error

    def _check_in_two_parts(
        self,
        steps: list[StepInput],
        float32_steps: list[StepInput],
        expected: Tensor,
        run_reference: Callable[[], Tensor],
        adapter: Adapter | None,
    ) -> rounding.Errors:
        program = self.program
        tp_group = self._tp_group
        baselines = self._tp_group.baselines
        assert baselines
        if replays := baselines.has_experts:
            tp_group.record_choices(steps)
        exact = tp_group.run_baseline(float32_steps, adapter, replays)
        replay = baselines.replay
        run_rounded = cache(partial(tp_group.run_baseline, steps, adapter, replays))
        precision = torch.float32 if tp_group.has_exact_baselines() else program.precision

        def check_plan(expected: Tensor, observer: Observer | None) -> float:
            logits = exact
            if replays:  # Again, with its own choices.
                logits = tp_group.run_baseline(float32_steps, adapter, observer=observer)
            if precision != torch.float32:
                return probe.compare(logits, expected, precision)
            own_errors = (rounding.max_errors(run_rounded(scale), exact) for scale in rounding.SCALES)
            return rounding.compare_float32(logits, expected, own_errors)

        error = verify_with_ties(check_plan, expected, run_reference, precision, self._source)
        self._report.float32_logprob_error = max(self._report.float32_logprob_error or 0, error)
        check_share_of_ties(replay.num_differing, replay.num_choices, program.precision)
        logits = probe.run_steps(steps, partial(program.forward, exact=True))
        return rounding.compare(logits, exact, map(run_rounded, rounding.SCALES), program.precision)

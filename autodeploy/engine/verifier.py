"""Decides whether a program's logits for some steps are the model's own.

With float32 between its ops, a program is compared with the reference directly. In a GPU's narrow types, that takes a
limit too loose to prove much. There the plan is proved in float32, and then the kernels are held to that run.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.engine.expert_ties import check_share_of_ties, verify_with_ties
from autodeploy.engine.source import Source
from autodeploy.engine.team import Team
from autodeploy.graph import rounding, verify
from autodeploy.ops.low_rank import Adapter
from autodeploy.report import Report
from autodeploy.step import StepInput


class Verifier:
    def __init__(self, program: Program, team: Team, source: Source, report: Report) -> None:
        self.program, self._team, self._source, self._report = program, team, source, report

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
        if not (baselines := self._team.baselines):

            def check(expected: Tensor) -> float:
                return verify.compare(verify.run_steps(steps, program.forward), expected, program.precision)

            return verify_with_ties(check, expected, run_reference, program, program.precision, self._source)

        run_float32 = partial(self._team.run_baseline, float32_steps or steps, adapter)
        exact = self._prove_plan(run_float32, expected, run_reference)
        if replays := baselines.has_experts:
            self._team.record_choices(steps)
            exact = run_float32(replays=True)
            check_share_of_ties(baselines.replay.num_differing, baselines.replay.num_choices, program.precision)
        rounded = (self._team.run_baseline(steps, adapter, replays, scale) for scale in rounding.SCALES)
        errors = rounding.compare(verify.run_steps(steps, program.forward), exact, rounded, program.precision)
        self._report.relative_kl = max(self._report.relative_kl or 0, errors.relative_kl)
        return errors.max_logprob_error

    def _prove_plan(self, run: Callable[[], Tensor], expected: Tensor, run_reference: Callable[[], Tensor]) -> Tensor:
        """The logits of the float32 run."""
        assert self._team.baselines
        precision = torch.float32 if self._team.has_exact_baselines() else self.program.precision
        logits = torch.empty(0)

        def check(expected: Tensor) -> float:
            nonlocal logits
            logits = run()
            return verify.compare(logits, expected, precision)

        error = verify_with_ties(check, expected, run_reference, self._team.baselines, precision, self._source)
        self._report.float32_logprob_error = max(self._report.float32_logprob_error or 0, error)
        return logits

"""Graph mode: capture, the passes, sizing, loading and verification."""

import logging
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from autodeploy.args import LlmArgs
from autodeploy.backends.program import cache_bytes_per_token
from autodeploy.engine import graph_sizing, sizing
from autodeploy.engine.deployment import Deployment, dtype_name, settled
from autodeploy.engine.routing import verify_with_ties
from autodeploy.engine.sight import Sight, fitted, probe_for_graph
from autodeploy.engine.team import Team
from autodeploy.engine.tower import Tower
from autodeploy.errors import (
    CheckpointError,
    DeploymentError,
    NotEnoughMemoryError,
    OptionError,
    RankError,
    describe,
)
from autodeploy.factories import ExportInfo, OpenModel
from autodeploy.graph import passes, verify
from autodeploy.graph.capture import capture
from autodeploy.graph.listing import list_one_layer
from autodeploy.processing import Processed
from autodeploy.report import Report

logger = logging.getLogger(__name__)

_tracing = threading.Lock()  # torch.export changes the state of the whole process.


class NoGraphError(DeploymentError):
    """A fault of graph mode, which the model's own code need not share."""

    reason: str


def deploy(
    asked: LlmArgs,
    team: Team,
    model: OpenModel,
    info: ExportInfo,
    num_weights: int,
    skipped: list[str],
    example: Processed | Sight,
    report: Report,
) -> Deployment:
    target, page_size = team.target, team.target.args.kv_cache_config.tokens_per_block
    example = fitted(asked.model, example, sizing.wanted_seq_len(asked, info.max_positions))
    vision = info.vision if isinstance(example, Processed) else None
    tower_dtype = torch.float32 if target.name == "cpu" else target.held_dtype  # That of the activations.
    tower_weights = vision.num_weights if vision else 0
    tower_bytes = tower_weights * tower_dtype.itemsize  # The first rank alone holds it.
    weight_bytes = (num_weights - tower_weights) * target.held_dtype.itemsize // team.size + tower_bytes
    sizing.check_weights_fit(asked, weight_bytes, target.free_memory(), target.can_hold_narrower)

    def read(*wanted: Any) -> torch.Tensor:
        team.crew.check()
        return target.rounded(model.read(*wanted))

    pictured = None
    with _explained(asked):
        if vision and isinstance(example, Processed):  # Before the slow capture, which it may show to be of no use.
            with report.stage("pictures"):
                probe_picture = partial(probe_for_graph, vision, example, read)
                pictured = probe_picture()
        split = _make_plans(model, info, team, skipped, report)
        plan, vocab_size = split.plans[0], _vocab_size(split)
    target.release()

    if team.size > 1:
        weight_bytes = max(plan.num_weights for plan in split.plans) * target.held_dtype.itemsize + tower_bytes
    sizing.check_weights_fit(asked, weight_bytes, free_bytes := team.free_memory(), target.can_hold_narrower)
    spare = pictured.sight.longest_span if pictured else 0  # A step finishes the span that it has begun.
    room = graph_sizing.fit(asked, target, split.plans, info.max_positions, free_bytes - weight_bytes, spare)
    args, budget, longest = target.args, room.budget, room.limits.max_seq_len

    probe = verify.make_probe(vocab_size, longest, info.position_axes, [spec.window for spec in plan.caches])
    with ExitStack() as on_failure, _explained(args):
        with report.stage("reference"):  # It goes first, so that its memory is free again before the weights come in.
            run_reference = partial(verify.run_reference, probe, model.module, info.forward, read)
            expected = run_reference()
        target.release()
        with report.stage("load"):
            tower = Tower(vision.load_tower(read, target.device, tower_dtype)) if vision else None
            program = team.load(split.plans, read, room.limits)
        on_failure.callback(program.close)
        with report.stage("cache"):
            num_pages = team.settle_cache(room.most_pages, room.count_pages)
        seq_len = sizing.fit_seq_len(args, room.seq_len, num_pages * page_size)
        with report.stage("verify"), sizing.out_of_memory("verifying", "kv_cache_config.free_gpu_memory_fraction"):
            check = partial(
                verify.verify, probe, forward=program.forward, page_size=page_size, precision=program.precision
            )
            report.max_logprob_error = verify_with_ties(check, expected, run_reference, program, model.module)
        sight = fitted(args.model, example, seq_len)  # The cache may have lowered it.
        if not isinstance(sight, Sight):
            assert pictured
            with report.stage("pictures"):
                options = (program, tower, page_size, budget.tokens, info.position_axes)
                error = verify_with_ties(lambda x: x.verify(*options), pictured, probe_picture, program, model.module)
            sight, report.max_logprob_error = pictured.sight, max(report.max_logprob_error, error)
        on_failure.pop_all()
    target.release()

    report.verified, report.backend, report.kernels = True, target.name, program.kernels
    report.weight_dtype, report.kv_cache_dtype = dtype_name(target.held_dtype), dtype_name(target.cache_dtype)
    report.kv_cache_tokens, report.window = num_pages * page_size, plan.window
    report.vocab_size, report.pytorch_ops = vocab_size, dict(program.pytorch_ops)
    cache_bytes = report.kv_cache_tokens * cache_bytes_per_token(plan.caches, target.cache_dtype)
    report.memory = {"weights": program.weight_bytes, "kv_cache": cache_bytes}
    report.ranks = [target.rank_report(team.places[0], program), *team.reports]
    report.transport = team.peers.name if team.peers else None
    report.takes_images, bars_reuse = not sight.refusal, None
    if tower:
        report.memory["tower"] = tower_bytes
    if plan.states:
        report.memory["states"], bars_reuse = room.state_bytes, "a recurrent state is not kept for each page"
        if asked.kv_cache_config.model_dump(exclude_unset=True).get("enable_block_reuse"):
            logger.warning("kv_cache_config.enable_block_reuse has no effect, because %s.", bars_reuse)
    args = settled(args, report, seq_len, budget, bars_reuse)
    return Deployment(
        args,
        program,
        report,
        budget,
        num_pages,
        vocab_size,
        plan.output.width,
        info.position_axes,
        plan.window,
        sight,
        tower,
    )


def _make_plans(model: OpenModel, info: ExportInfo, team: Team, skipped: list[str], report: Report) -> passes.Split:
    with report.stage("capture"), _tracing, team.watching(model.module):
        plan = capture(model.module, info.forward, info.embedding, info.position_axes)
    report.layer_before = list_one_layer(plan)
    with report.stage("passes"):
        split = passes.plans_for_ranks(plan, skipped, team.size)
    report.matches, report.sharded, report.replicated = split.matches, split.sharded, split.replicated
    report.layer_after = list_one_layer(split.plans[0])
    return split


def _vocab_size(split: passes.Split) -> int:
    width = split.plans[0].output.width
    if (size := split.vocab_size or width) < width:
        raise DeploymentError(f"it gives {width} logits but has embeddings for only {size} tokens")
    return size


def skipped_passes(args: LlmArgs) -> list[str]:
    return [name for name, options in args.transforms.items() if not options.get("enabled", True)]


@contextmanager
def _explained(args: LlmArgs) -> Iterator[None]:
    """Whatever goes wrong is a fault of graph mode, but for what the model's own code would run into as well."""
    try:
        with sizing.out_of_memory("preparing the graph", "max_seq_len, or use a smaller model"):
            yield
    except (OptionError, CheckpointError, NotEnoughMemoryError, RankError):
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the tensors.
        is_refusal = isinstance(error, DeploymentError)
        reason = str(error).rstrip(".") if is_refusal else f"preparing the graph failed ({describe(error)})"
        failure = NoGraphError(f"{args.model!r} cannot run in graph mode: {reason}.")
        failure.reason = reason
        raise failure from error.__cause__ if is_refusal else error

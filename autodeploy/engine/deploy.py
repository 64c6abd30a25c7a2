"""The way of a model: from a factory to a verified program, in graph mode or else on the model's own code."""

import logging
from collections.abc import Callable

import torch

from autodeploy.args import LlmArgs
from autodeploy.engine import graph_mode, sizing, transformers_mode
from autodeploy.engine.deployment import Deployment
from autodeploy.engine.sight import example_for
from autodeploy.engine.targets import choose_target
from autodeploy.engine.team import Team
from autodeploy.errors import DeploymentError, OptionError
from autodeploy.factories import ModelFactory
from autodeploy.processing import Processed
from autodeploy.report import Report

logger = logging.getLogger(__name__)


@torch.no_grad()
def deploy(
    args: LlmArgs, factory: ModelFactory, make_example: Callable[[], Processed] | None = None, team: Team | None = None
) -> Deployment:
    """Pictures are taken only with `make_example`, which gives the prompt that they are verified on."""
    team = team or Team.alone(args)
    report, skipped = Report(args.model), graph_mode.skipped_passes(args)
    if config := factory.get_quant_config():
        method = config.get("quant_method")
        raise DeploymentError(f"{args.model!r} is quantized ({method}), which is not supported. Use a float one.")
    with report.stage("build"):
        model = factory.open_model()
        (info,) = factory.get_export_infos(model.module)
    stored_dtype, num_weights = model.dtype, sum(weight.numel() for weight in model.module.parameters())
    target = choose_target(args, stored_dtype, factory.get_cache_config_updates(), team.places[0])
    sizing.wanted_seq_len(args, info.max_positions)  # Fails before the slow part.
    team.open(args, target, factory, stored_dtype)

    reason, example = None, example_for(args.model, make_example if info.vision else None)
    if args.mode != "transformers":
        try:
            return graph_mode.deploy(args, team, model, info, num_weights, skipped, example, report)
        except graph_mode.NoGraphError as error:
            team.crew.check()  # The loss of a rank explains whatever follows it.
            if args.mode == "graph":
                raise
            reason = error.reason
            logger.debug("Graph mode failed.", exc_info=True)
    if team.size > 1:
        raise OptionError(
            f"{args.model!r} cannot run in graph mode: {reason}. Only a graph can be split over {team.size} ranks."
            " Pass world_size=1; data_parallel_size works in either mode."
        )
    if options := ", ".join(transformers_mode.unmet_options(args, target)):
        cause = f"{args.model!r} cannot run in graph mode: {reason}. " if reason else ""
        raise OptionError(f'{cause}mode="transformers" cannot honour {options}. Leave that unset.')
    if reason:
        logger.warning("%r falls back to its own code, which is slower than graph mode: %s.", args.model, reason)
    del model, info  # Tracing may have left marks on this module, so a new one is built.
    target = choose_target(args, stored_dtype, factory.get_cache_config_updates(), team.places[0])
    target.release()
    report = Report(args.model, "transformers", reason, seconds=report.seconds)
    deployment = transformers_mode.deploy(args, target, factory, num_weights, example, report)
    report.ranks = [target.rank_report(team.places[0], deployment.program)]
    return deployment

"""All ranks of one LLM, as rank 0 sees them: `data_parallel_size` teams of `world_size` ranks each."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from autodeploy.config.llm_args import MAX_RANKS, LlmArgs
from autodeploy.core.report import Report
from autodeploy.core.step_input import StepInput
from autodeploy.distributed import serialization
from autodeploy.distributed.connection import Invitation
from autodeploy.distributed.control import Crew
from autodeploy.distributed.job import Job, LaunchedJob, SpawnedJob
from autodeploy.distributed.placement import Seat, assign_places
from autodeploy.engine.core import Engine
from autodeploy.engine.loaded_model import Deployment
from autodeploy.errors import DeploymentError, OptionError
from autodeploy.executor.dp_router import Router
from autodeploy.executor.local import Executor, GenerationExecutor
from autodeploy.executor.remote import RemoteExecutor
from autodeploy.factories import ModelFactory
from autodeploy.graph import probe
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader.draft_model import check_options, deploy_with_drafts
from autodeploy.worker.tp_group import Team

logger = logging.getLogger(__name__)

serialization.allow(Report)
_asking = threading.Lock()  # A launcher's ranks answer all LLMs of the process.


class Ranks:
    def __init__(self, args: LlmArgs, launched: LaunchedJob | None, rank_module: str) -> None:
        """Without a launcher the ranks start here, and get ready while the caller goes on."""
        check_options(args)
        self.args = args = _with_world_size(args, launched)
        self._team_size = args.tensor_parallel_size
        self._size = self._team_size * args.data_parallel_size
        self._job: Job | None = launched if self._size > 1 else None
        if self._size > 1 and not launched:
            self._job = SpawnedJob(self._size, args.rank_timeout, rank_module)
        self._crews: list[Crew] = []  # This rank's followers, and then the leader of each other team.
        self._team: Team | None = None

    def deploy(self, factory: ModelFactory, make_example: Callable[[], Processed] | None) -> Deployment:
        """This rank's replica, once all are ready."""
        deployment = deploy_with_drafts(self.args, factory, make_example, self._form_teams(factory))
        try:
            if self._crews[1:]:
                self._await_replicas(deployment)
        except BaseException:
            for each in filter(None, (deployment, deployment.draft_model)):
                each.program.close()
            raise
        return deployment

    def _form_teams(self, factory: ModelFactory) -> Team:
        """Returns this rank's. The others deploy the model on their own."""
        if self._job is None:
            self._team = Team.alone(self.args)
            return self._team
        with _asking:
            self._job.crew.timeout = max(self._job.crew.timeout, self.args.rank_timeout)
            self._job.crew.tell({"order": "describe"}, range(1, self._size))
            seats = self._job.crew.answers(range(1, self._size)).values()
        places = assign_places(self.args, [Seat.here(), *seats])
        teams = [places[first : first + self._team_size] for first in range(0, self._size, self._team_size)]
        self._crews = [Crew(self.args.rank_timeout, self._job.crew) for _ in teams]
        recipe = _recipe(self.args, factory) if teams[1:] else {}
        for crew, (leader, *followers) in zip(self._crews[1:], teams[1:], strict=True):
            crew.on_note = lambda rank, note: self._summon("follow", *note)
            crew.recruit([leader.rank], leader.host != places[0].host, partial(self._summon, "lead", [leader.rank]))
            crew.tell(recipe | {"places": [leader, *followers]})
        self._team = Team(teams[0], self._crews[0])
        self._team.recruit(partial(self._summon, "follow"))
        return self._team

    def _summon(self, role: str, ranks: list[int], invitation: Invitation) -> None:
        assert self._job
        self._job.crew.tell({"order": role, "invitation": invitation}, ranks)

    def _await_replicas(self, deployment: Deployment) -> None:
        """Lowers the deployment's limits to those that every replica meets."""
        report, expected = deployment.report, sample_logits(deployment)
        for crew in self._crews[1:]:
            ((rank, (other, max_num_tokens, logits)),) = crew.answers(patient=True).items()
            for name in ("mode", "takes_images", "vocab_size", "weight_dtype"):
                if getattr(other, name) != getattr(report, name):
                    raise DeploymentError(
                        f"The replicas differ: {name} is {getattr(report, name)!r} on rank 0, and"
                        f" {getattr(other, name)!r} on rank {rank}. Give all hosts the same checkpoint and packages."
                    )
            try:
                probe.compare(logits, expected, deployment.program.precision)
            except (DeploymentError, RuntimeError):
                raise DeploymentError(
                    f"The replicas on ranks 0 and {rank} give different logits. Give all hosts the same checkpoint,"
                    " and pin a Hub model with revision."
                ) from None
            report.ranks += other.ranks
            report.max_logprob_error = max(report.max_logprob_error or 0, other.max_logprob_error)
            report.max_seq_len = min(report.max_seq_len, other.max_seq_len)
            max_num_tokens = min(deployment.args.max_num_tokens or 0, max_num_tokens)
            limits = {"max_seq_len": report.max_seq_len, "max_num_tokens": max_num_tokens}
            deployment.args = deployment.args.model_copy(update=limits)

    def executor(self, deployment: Deployment) -> GenerationExecutor:
        local = Executor(Engine(deployment))
        self.on_failure(local.fail)
        if self.args.data_parallel_size == 1:
            return local
        cache = deployment.args.kv_cache_config
        replicas: list[GenerationExecutor] = [local, *map(RemoteExecutor, self._crews[1:])]
        return Router(replicas, cache.tokens_per_block, deployment.num_pages if cache.enable_block_reuse else 0)

    def on_failure(self, callback: Callable[[Exception], None]) -> None:
        if self._crews:
            self._crews[0].on_failure(callback)

    def close(self) -> None:
        """Ranks that a launcher started stay for the next LLM."""
        if self._team:
            self._team.close()
        for crew in self._crews:
            crew.close()
        if isinstance(self._job, SpawnedJob):
            self._job.close()


@torch.no_grad()
def sample_logits(deployment: Deployment) -> Tensor:
    """Each replica is verified against its own files. Equal logits for a few tokens show that those are the same."""
    step = StepInput(deployment.args.kv_cache_config.tokens_per_block)
    token_ids = [(7 + 101 * place) % deployment.vocab_size for place in range(min(8, deployment.report.max_seq_len))]
    step.add(token_ids, 0, [0], 1, deployment.position_axes)
    program, may_round = deployment.program, deployment.program.may_round_inputs
    program.may_round_inputs = False  # That would blow up the small differences between two kinds of CPU.
    logits = program.forward(step).to("cpu", copy=True)
    program.may_round_inputs = may_round
    program.forget(0)
    return logits


def _with_world_size(args: LlmArgs, launched: LaunchedJob | None) -> LlmArgs:
    size, replicas = args.tensor_parallel_size, args.data_parallel_size
    if launched and "world_size" not in args.model_fields_set:
        size = max(1, launched.size // replicas)
        args = args.model_copy(update={"world_size": size, "tensor_parallel_size": size})
    wanted = f"world_size={size}{f' times data_parallel_size={replicas}' * (replicas > 1)}"
    if size * replicas > MAX_RANKS:
        raise OptionError(f"{wanted} is more than the {MAX_RANKS} ranks that a job may have.")
    if launched and size * replicas > launched.size:
        raise OptionError(
            f"{wanted} needs {size * replicas} ranks, and {launched.launcher.name} started {launched.size}."
            " Start that many, or start the script without a launcher."
        )
    if launched and size * replicas < launched.size:
        logger.warning(
            "%s leaves %d of the job's %d ranks idle.", wanted, launched.size - size * replicas, launched.size
        )
    if args.moe_expert_parallel_size not in (None, -1, size):
        raise OptionError(f"Experts are spread over all of world_size={size}. Leave moe_expert_parallel_size unset.")
    if size > 1 and args.mode == "transformers":
        raise OptionError(f'mode="transformers" cannot split a model over {size} ranks. data_parallel_size works.')
    return args


def _recipe(args: LlmArgs, factory: ModelFactory) -> dict[str, Any]:
    """What another rank needs to deploy the same model."""
    recipe: dict[str, Any] = {"args": args.to_data(), "factory_module": type(factory).__module__, "tokenizer": {}}
    if not isinstance(args.tokenizer, str | None):
        with TemporaryDirectory() as folder:
            args.tokenizer.save_pretrained(folder)
            recipe["tokenizer"] = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    try:
        serialization.encode(recipe)
    except TypeError as error:
        raise OptionError(
            f"With data_parallel_size, model_kwargs and tokenizer_kwargs must be plain: {error}."
        ) from None
    return recipe

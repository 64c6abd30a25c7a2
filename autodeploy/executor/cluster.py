"""All ranks of one LLM, as rank 0 sees them: `data_parallel_size` tensor-parallel groups of `world_size` ranks each."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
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
from autodeploy.distributed.connection import RendezvousInfo
from autodeploy.distributed.control import ControlGroup
from autodeploy.distributed.job import Job, LaunchedJob, SpawnedJob
from autodeploy.distributed.placement import HostResources, assign_places
from autodeploy.engine.core import Engine
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.errors import DeploymentError, OptionError
from autodeploy.executor.base import GenerationExecutor
from autodeploy.executor.dp_router import DataParallelRouter
from autodeploy.executor.local import LocalExecutor
from autodeploy.executor.remote import RemoteExecutor
from autodeploy.factories import ModelFactory
from autodeploy.graph import probe
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader.load import load_model
from autodeploy.loader.speculation import check_options
from autodeploy.worker.tp_group import TensorParallelGroup

logger = logging.getLogger(__name__)

serialization.allow(Report)
_asking = threading.Lock()  # A launcher's ranks answer all LLMs of the process.


class Cluster:
    def __init__(self, args: LlmArgs, launched: LaunchedJob | None, rank_module: str) -> None:
        """Without a launcher the ranks start here, and get ready while the caller goes on."""
        check_options(args)
        self.args = args = _with_world_size(args, launched)
        self._tp_group_size = args.tensor_parallel_size
        self._size = self._tp_group_size * args.data_parallel_size
        self._job: Job | None = launched if self._size > 1 else None
        if self._size > 1 and not launched:
            self._job = SpawnedJob(self._size, args.rank_timeout, rank_module)
        self._controls: list[
            ControlGroup
        ] = []  # This rank's workers, and then the driver of each other tensor-parallel group.
        self._tp_group: TensorParallelGroup | None = None

    def deploy(self, factory: ModelFactory, make_example: Callable[[], Processed] | None) -> LoadedModel:
        """This rank's replica, once all are ready."""
        loaded_model = load_model(self.args, factory, make_example, self._form_tp_groups(factory))
        try:
            if self._controls[1:]:
                self._await_replicas(loaded_model)
        except BaseException:
            for each in filter(None, (loaded_model, loaded_model.draft_model)):
                each.program.close()
            raise
        return loaded_model

    def _form_tp_groups(self, factory: ModelFactory) -> TensorParallelGroup:
        """Returns this rank's. The others deploy the model on their own."""
        if self._job is None:
            self._tp_group = TensorParallelGroup.alone(self.args)
            return self._tp_group
        with _asking:
            self._job.control.timeout = max(self._job.control.timeout, self.args.rank_timeout)
            self._job.control.tell({"order": "describe"}, range(1, self._size))
            seats = self._job.control.answers(range(1, self._size)).values()
        places = assign_places(self.args, [HostResources.here(), *seats])
        tp_groups = [places[first : first + self._tp_group_size] for first in range(0, self._size, self._tp_group_size)]
        self._controls = [ControlGroup(self.args.rank_timeout, self._job.control) for _ in tp_groups]
        recipe = _recipe(self.args, factory) if tp_groups[1:] else {}
        for control, (driver, *workers) in zip(self._controls[1:], tp_groups[1:], strict=True):
            control.on_note = lambda rank, note: self._summon("follow", *note)
            control.recruit([driver.rank], driver.host != places[0].host, partial(self._summon, "lead", [driver.rank]))
            control.tell(recipe | {"places": [driver, *workers]})
        self._tp_group = TensorParallelGroup(tp_groups[0], self._controls[0])
        self._tp_group.recruit(partial(self._summon, "follow"))
        return self._tp_group

    def _summon(self, role: str, ranks: list[int], invitation: RendezvousInfo) -> None:
        assert self._job
        self._job.control.tell({"order": role, "invitation": invitation}, ranks)

    def _await_replicas(self, loaded_model: LoadedModel) -> None:
        """Lowers the deployment's limits to those that every replica meets."""
        report = loaded_model.report
        expected = sample_logits(loaded_model)
        for control in self._controls[1:]:
            ((rank, (other, max_num_tokens, logits)),) = control.answers(patient=True).items()
            for name in ("mode", "takes_images", "vocab_size", "weight_dtype"):
                if getattr(other, name) != getattr(report, name):
                    raise DeploymentError(
                        f"The replicas differ: {name} is {getattr(report, name)!r} on rank 0, and"
                        f" {getattr(other, name)!r} on rank {rank}. Give all hosts the same checkpoint and packages."
                    )
            try:
                probe.compare(logits, expected, loaded_model.program.precision)
            except (DeploymentError, RuntimeError):
                raise DeploymentError(
                    f"The replicas on ranks 0 and {rank} give different logits. Give all hosts the same checkpoint,"
                    " and pin a Hub model with revision."
                ) from None
            report.ranks += other.ranks
            report.max_logprob_error = max(report.max_logprob_error or 0, other.max_logprob_error)
            config = loaded_model.config
            loaded_model.config = replace(
                config,
                max_seq_len=min(config.max_seq_len, other.max_seq_len),
                max_num_tokens=min(config.max_num_tokens, max_num_tokens),
            )
            report.max_seq_len = loaded_model.config.max_seq_len

    def executor(self, loaded_model: LoadedModel) -> GenerationExecutor:
        local = LocalExecutor(Engine(loaded_model))
        self.on_failure(local.fail)
        if self.args.data_parallel_size == 1:
            return local
        cache = loaded_model.config.cache
        replicas: list[GenerationExecutor] = [local, *map(RemoteExecutor, self._controls[1:])]
        return DataParallelRouter(
            replicas, cache.block_size, loaded_model.num_blocks if cache.enable_block_reuse else 0
        )

    def on_failure(self, callback: Callable[[Exception], None]) -> None:
        if self._controls:
            self._controls[0].on_failure(callback)

    def close(self) -> None:
        """Ranks that a launcher started stay for the next LLM."""
        if self._tp_group:
            self._tp_group.close()
        for control in self._controls:
            control.close()
        if isinstance(self._job, SpawnedJob):
            self._job.close()


@torch.no_grad()
def sample_logits(loaded_model: LoadedModel) -> Tensor:
    """Each replica is verified against its own files. Equal logits for a few tokens show that those are the same."""
    step = StepInput(loaded_model.config.cache.block_size)
    token_ids = [
        (7 + 101 * place) % loaded_model.vocab_size for place in range(min(8, loaded_model.config.max_seq_len))
    ]
    step.add(token_ids, 0, [0], 1, loaded_model.position_axes)
    program = loaded_model.program
    # Rounded inputs would blow up the small differences between two kinds of CPU.
    logits = program.forward(step, exact=True).to("cpu", copy=True)
    program.forget(0)
    return logits


def _with_world_size(args: LlmArgs, launched: LaunchedJob | None) -> LlmArgs:
    size = args.tensor_parallel_size
    replicas = args.data_parallel_size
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

"""All ranks of one LLM, as rank 0 sees them."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from autodeploy.config.llm_args import MAX_RANKS, LlmArgs
from autodeploy.distributed.control import ControlGroup
from autodeploy.distributed.dispatcher import Dispatcher
from autodeploy.distributed.host import HostResources
from autodeploy.distributed.job import Job, LaunchedJob, SpawnedJob
from autodeploy.distributed.messages import DescribeHost, StartReplica, StartWorker
from autodeploy.distributed.placement import place_ranks
from autodeploy.distributed.ray_job import RayJob
from autodeploy.distributed.rendezvous import RendezvousInfo
from autodeploy.engine.core import Engine
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.errors import OptionError
from autodeploy.executor.base import GenerationExecutor
from autodeploy.executor.dp_router import DataParallelRouter
from autodeploy.executor.local import LocalExecutor
from autodeploy.executor.messages import REPLICA_PROTOCOL, LoadReplica, ReplicaReady, WorkersWanted
from autodeploy.executor.remote import RemoteExecutor
from autodeploy.executor.replica_check import check_replica, fingerprint_logits
from autodeploy.factories import ModelFactory
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader.load import load_model
from autodeploy.loader.speculation import check_options
from autodeploy.worker.tp_group import TensorParallelGroup

logger = logging.getLogger(__name__)

_describe_hosts_lock = threading.Lock()  # A launcher's ranks reply to all LLMs of the process.


class Cluster:
    """The ranks of one LLM: `data_parallel_size` replicas, each a tensor-parallel group of `world_size` ranks.

    Rank 0 is the driver of the first replica. Without a launcher the other ranks are started here or by Ray, and get
    ready while the caller goes on.

    Args:
        args: The options. The attribute `args` has them with the launcher's `world_size`, if they give none.
        launched: The job of mpirun or torchrun, if there is one.
        rank_module: The module that ranks run when they are started here.

    Raises:
        OptionError: If the options do not fit the number of ranks.
    """

    def __init__(self, args: LlmArgs, launched: LaunchedJob | None, rank_module: str) -> None:
        check_options(args)
        self.args = _with_world_size(args, launched)
        _check_sizes(self.args, launched)
        self._num_ranks = self.args.tensor_parallel_size * self.args.data_parallel_size
        self._tp_group: TensorParallelGroup | None = None  # Rank 0's own.
        self._replicas: list[ControlGroup] = []  # Each holds the driver of another replica.
        self._job: Job | None = None
        if self._num_ranks > 1 and args.orchestrator_type == "ray":
            self._job = RayJob(self._num_ranks, args, rank_module)
        elif self._num_ranks > 1:
            self._job = launched or SpawnedJob(self._num_ranks, args.rank_timeout, rank_module)

    def load_model(self, factory: ModelFactory, make_example: Callable[[], Processed] | None) -> LoadedModel:
        """Loads the model on all replicas, and returns rank 0's once all are ready.

        Args:
            factory: The source of the checkpoint.
            make_example: Returns the prompt on which images are verified. Without it, the model takes none.
        """
        loaded_model = load_model(self.args, factory, make_example, self._start_ranks(factory))
        try:
            if self._replicas:
                return self._wait_for_replicas(loaded_model)
        except BaseException:
            loaded_model.program.close()
            if loaded_model.draft_model:
                loaded_model.draft_model.program.close()
            raise
        return loaded_model

    def _start_ranks(self, factory: ModelFactory) -> TensorParallelGroup:
        """Gives each rank its role, and returns rank 0's group. The other replicas go on to load by themselves."""
        job = self._job
        if job is None:
            self._tp_group = TensorParallelGroup.alone(self.args)
            return self._tp_group
        placements = place_ranks(self.args, self._describe_hosts(job))
        if isinstance(job, RayJob) and job.own_device:
            placements[0].device = job.own_device
        size = self.args.tensor_parallel_size
        self._tp_group = TensorParallelGroup(placements[:size], self.args.rank_timeout, job.control)
        if self._num_ranks > size:
            command = _load_command(self.args, factory)
            for first in range(size, self._num_ranks, size):
                own_command = replace(command, placements=placements[first : first + size])
                self._start_replica(job, own_command, own_host=placements[0].host)
        self._tp_group.accept_workers(self._start_workers)
        return self._tp_group

    def _describe_hosts(self, job: Job) -> list[HostResources]:
        others = range(1, self._num_ranks)
        with _describe_hosts_lock:
            job.control.timeout = max(job.control.timeout, self.args.rank_timeout)
            job.control.broadcast(DescribeHost(), others)
            replies = job.control.collect_replies(HostResources, others)
        return [HostResources.here(), *replies.values()]

    def _start_replica(self, job: Job, command: LoadReplica, own_host: str) -> None:
        driver = command.placements[0]
        control = ControlGroup(self.args.rank_timeout, REPLICA_PROTOCOL, job.control)
        self._replicas.append(control)
        dispatcher = Dispatcher()
        dispatcher.add(WorkersWanted, lambda wanted: self._start_workers(wanted.ranks, wanted.rendezvous))
        control.on_notification(dispatcher)

        def send_rendezvous(rendezvous: RendezvousInfo) -> None:
            job.control.broadcast(StartReplica(rendezvous), [driver.rank])

        control.accept_workers([driver.rank], driver.host != own_host, send_rendezvous)
        control.broadcast(command)

    def _start_workers(self, ranks: list[int], rendezvous: RendezvousInfo) -> None:
        assert self._job
        self._job.control.broadcast(StartWorker(rendezvous), ranks)

    def _wait_for_replicas(self, loaded_model: LoadedModel) -> LoadedModel:
        """Checks the other replicas and adds them to the report. Returns the model with limits that all meet."""
        config = loaded_model.config
        report = loaded_model.report
        logits = fingerprint_logits(loaded_model)
        for control in self._replicas:
            ((rank, replica),) = control.collect_replies(ReplicaReady, use_timeout=False).items()
            check_replica(loaded_model, logits, rank, replica)
            config = replace(
                config,
                max_seq_len=min(config.max_seq_len, replica.report.max_seq_len),
                max_num_tokens=min(config.max_num_tokens, replica.max_num_tokens),
            )
            report.ranks += replica.report.ranks
            report.max_logprob_error = max(report.max_logprob_error or 0, replica.report.max_logprob_error or 0)
        report.max_seq_len = config.max_seq_len
        return replace(loaded_model, config=config)

    def executor(self, loaded_model: LoadedModel) -> GenerationExecutor:
        """Starts rank 0's engine, and returns what takes the LLM's requests: that engine, or a router over all."""
        local = LocalExecutor(Engine(loaded_model))
        self.on_failure(local.fail)
        if not self._replicas:
            return local
        cache = loaded_model.config.cache
        num_cached_blocks = loaded_model.num_blocks if cache.enable_block_reuse else 0
        replicas: list[GenerationExecutor] = [local, *map(RemoteExecutor, self._replicas)]
        return DataParallelRouter(replicas, cache.block_size, num_cached_blocks)

    def on_failure(self, callback: Callable[[Exception], None]) -> None:
        """Has `callback` called if rank 0's replica cannot go on, because a rank has failed."""
        if self._job and self._tp_group:
            self._tp_group.control.on_failure(callback)

    def close(self) -> None:
        """Ends this LLM on all ranks. Those that a launcher started stay for the next LLM."""
        if self._tp_group:
            self._tp_group.close()
        for control in self._replicas:
            control.close()
        if isinstance(self._job, SpawnedJob | RayJob):
            self._job.close()


def _with_world_size(args: LlmArgs, launched: LaunchedJob | None) -> LlmArgs:
    """Under a launcher, makes `world_size` default to as many ranks as each replica can get."""
    if not launched or "world_size" in args.model_fields_set:
        return args
    size = max(1, launched.size // args.data_parallel_size)
    return args.model_copy(update={"world_size": size, "tensor_parallel_size": size})


def _check_sizes(args: LlmArgs, launched: LaunchedJob | None) -> None:
    size = args.tensor_parallel_size
    num_ranks = size * args.data_parallel_size
    wanted = f"world_size={size}"
    if args.data_parallel_size > 1:
        wanted += f" times data_parallel_size={args.data_parallel_size}"
    if num_ranks > MAX_RANKS:
        raise OptionError(f"{wanted} is more than the {MAX_RANKS} ranks that a job may have.")
    if launched and args.orchestrator_type:
        raise OptionError(f"{launched.launcher.name} has started the ranks already. Leave orchestrator_type unset.")
    if launched and num_ranks > launched.size:
        raise OptionError(
            f"{wanted} needs {num_ranks} ranks, and {launched.launcher.name} started {launched.size}."
            " Start that many, or start the script without a launcher."
        )
    if launched and num_ranks < launched.size:
        logger.warning("%s leaves %d of the job's %d ranks idle.", wanted, launched.size - num_ranks, launched.size)
    if args.moe_expert_parallel_size not in (None, -1, size):
        raise OptionError(f"Experts are spread over all of world_size={size}. Leave moe_expert_parallel_size unset.")
    if size > 1 and args.mode == "transformers":
        raise OptionError(f'mode="transformers" cannot split a model over {size} ranks. data_parallel_size works.')


def _load_command(args: LlmArgs, factory: ModelFactory) -> LoadReplica:
    """Returns the command that has a replica load the same model. It still lacks the replica's placements."""
    command = LoadReplica(args.to_data(), type(factory).__module__, _tokenizer_files(args), placements=[])
    try:
        REPLICA_PROTOCOL.encode(command)
    except TypeError as error:
        raise OptionError(
            f"With data_parallel_size, model_kwargs and tokenizer_kwargs must be plain: {error}."
        ) from None
    return command


def _tokenizer_files(args: LlmArgs) -> dict[str, bytes]:
    """Returns the files of a tokenizer that was given as an object, since the object itself cannot be sent."""
    if isinstance(args.tokenizer, str | None):
        return {}
    with TemporaryDirectory() as folder:
        args.tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}

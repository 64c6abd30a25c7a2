"""The ranks of one LLM as actors in a Ray placement group. Ray only places them: no step goes through it."""

import importlib
import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.client import ControlClient
from autodeploy.distributed.host import HostResources, host_id
from autodeploy.distributed.job import Job
from autodeploy.distributed.messages import JOB_PROTOCOL
from autodeploy.distributed.ray_cluster import join_cluster, rank_resources
from autodeploy.distributed.rendezvous import RendezvousInfo
from autodeploy.errors import AutoDeployError, RankError

_OWN_NODE_SECONDS = 2  # How long the ranks wait for room beside rank 0, before any node will do.


class _Rank:
    """The actor of one rank."""

    def host(self) -> str:
        return host_id()

    def gpu(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def run(self, module: str, rendezvous: RendezvousInfo, rank: int) -> None:
        client = ControlClient(rendezvous, rank, JOB_PROTOCOL)
        client.on_driver_lost = lambda: os._exit(0)
        importlib.import_module(module).serve(client)


class _GroupRemover:
    """An actor that removes a placement group once a rank in it has died, and then exits.

    Ray ends the ranks with the process that has started them, but keeps their group until its whole job ends.
    """

    def __init__(self, group: Any, rank: Any) -> None:
        ray = join_cluster()
        with suppress(ray.exceptions.RayError):
            while True:
                with suppress(ray.exceptions.ActorUnavailableError):
                    ray.get(rank.host.remote())  # A rank that runs never answers.
                time.sleep(1)
        ray.util.remove_placement_group(group)
        ray.actor.exit_actor()


class RayJob(Job):
    """Ranks that Ray starts for one LLM. Rank 0 is this process, and the others end with it.

    In a placement group with a bundle for each rank, as a Serve replica has, the others take the bundles after the
    first. Otherwise the job makes a group of its own.

    Args:
        size: The number of ranks.
        args: The options, which say what a rank reserves.
        module: The module whose `serve` the ranks run.

    Attributes:
        own_device: The GPU that Ray has reserved for rank 0, if this process can see others too.

    Raises:
        RankError: If the cluster has no room for the ranks within `rank_timeout`.
    """

    def __init__(self, size: int, args: LlmArgs, module: str) -> None:
        self._ray = join_cluster()
        self._resources = rank_resources(args, has_gpus=HostResources.here().gpus > 0)
        super().__init__(size, args.rank_timeout)
        self.own_device: str | None = None
        self._own_group: Any = None
        self._actors: list[Any] = []
        try:
            ranks = self._start_actors()
            hosts = self._get([actor.host.remote() for actor in ranks])
            on_other_hosts = set(hosts) != {host_id()}
            self.control.accept_workers(range(1, size), on_other_hosts, partial(self._run_ranks, ranks, module))
        except BaseException:
            self.close()
            raise

    def _start_actors(self) -> list[Any]:
        """Returns the actors of all ranks but rank 0."""
        group = self._ray.util.get_current_placement_group()
        if group and group.bundle_count >= self.size:
            return [self._start_actor(group, bundle) for bundle in range(1, self.size)]
        if "GPU" not in self._resources or self._ray.get_gpu_ids():
            return self._start_in_own_group(self.size - 1, num_here=0)
        # Ray knows of no GPU that this process uses, and could give that one to another rank.
        holder, *ranks = self._start_in_own_group(self.size, num_here=1)
        (gpu,) = self._get([holder.gpu.remote()])
        self.own_device = device_of(gpu, os.environ.get("CUDA_VISIBLE_DEVICES"))
        return ranks

    def _start_in_own_group(self, count: int, num_here: int) -> list[Any]:
        """Starts actors on this node if all fit. Otherwise only the first `num_here` must be on it."""
        util = self._ray.util
        here = {"ray.io/node-id": self._ray.get_runtime_context().get_node_id()}
        reserve = partial(util.placement_group, [self._resources] * count, "PACK")
        group = self._own_group = reserve(bundle_label_selector=[here] * count)
        if not group.wait(_OWN_NODE_SECONDS):
            util.remove_placement_group(group)
            group = self._own_group = reserve(bundle_label_selector=[here] * num_here + [{}] * (count - num_here))
        actors = [self._start_actor(group, bundle) for bundle in range(count)]
        if self._ray.get_runtime_context().get_actor_id():  # An actor may end long before its job, as Ray Data's do.
            outliving = {"lifetime": "detached", "namespace": "autodeploy", "scheduling_strategy": "DEFAULT"}
            self._ray.remote(_GroupRemover).options(num_cpus=0, max_restarts=-1, **outliving).remote(group, actors[0])
        return actors

    def _start_actor(self, group: Any, bundle: int) -> Any:
        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, bundle)
        resources = {"num_cpus": self._resources["CPU"], "num_gpus": self._resources.get("GPU", 0)}
        actor = self._ray.remote(_Rank).options(scheduling_strategy=strategy, **resources).remote()
        self._actors.append(actor)
        return actor

    def _get(self, references: list[Any]) -> list[Any]:
        timeout = self.control.timeout
        try:
            return self._ray.get(references, timeout=timeout)
        except self._ray.exceptions.GetTimeoutError:
            raise RankError(
                f"Ray has found no room for {self.size} ranks with {self._resources} each within"
                f" rank_timeout={timeout:g} s. `ray status` shows what the cluster has free."
            ) from None
        except self._ray.exceptions.RayError as error:
            raise RankError(f"Ray cannot start a rank ({_last_line(error)})") from None

    def _run_ranks(self, actors: list[Any], module: str, rendezvous: RendezvousInfo) -> None:
        for rank, actor in enumerate(actors, 1):
            arguments = (rank, actor.run.remote(module, rendezvous, rank))
            threading.Thread(target=self._watch, args=arguments, name=f"autodeploy-rank-{rank}", daemon=True).start()

    def _watch(self, rank: int, running: Any) -> None:
        """Reports a rank's end. Before the rank has connected, nothing else would."""
        error = running.future().exception()
        if error:
            self.control.fail(RankError(f"Rank {rank} died ({_last_line(error)})"))

    def _handle_failure(self, error: AutoDeployError) -> None:
        super()._handle_failure(error)
        self._kill()

    def _kill(self) -> None:
        if not self._ray.is_initialized():  # At exit, Ray may have left first. The ranks have then gone with it.
            return
        for actor in self._actors:
            self._ray.kill(actor)
        if self._own_group:
            self._ray.util.remove_placement_group(self._own_group)

    def close(self) -> None:
        """Ends the ranks, and frees what they have reserved. In a fork, this does nothing."""
        if os.getpid() == self._pid:
            self.control.close()
            self._kill()


def device_of(gpu: str, visible_gpus: str | None) -> str:
    """Returns PyTorch's name for a GPU that Ray has named, in a process with this CUDA_VISIBLE_DEVICES."""
    if visible_gpus is None and gpu.isdecimal():
        return f"cuda:{gpu}"
    visible = [name.strip() for name in (visible_gpus or "").split(",")]
    if gpu not in visible:
        raise RankError(f"Ray has reserved GPU {gpu} for rank 0. Give this process the node's CUDA_VISIBLE_DEVICES.")
    return f"cuda:{visible.index(gpu)}"


def _last_line(error: BaseException) -> str:
    """Ray's errors hold a traceback, or a page about the actor."""
    return str(error).strip().rpartition("\n")[2]

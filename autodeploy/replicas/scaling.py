"""How many replicas there are and what each reserves, as options of a Serve deployment."""

import logging
from dataclasses import dataclass
from typing import Any

from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.ray_cluster import rank_resources
from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

ALL_REQUESTS = 1_000_000  # As `max_ongoing_requests`, it leaves the limit to the server, which answers with 429.
_DEFAULT_BATCH_SIZES = {"cpu": 64, "cuda": 256}  # Those of the platforms, which only a replica may import.
_AUTOSCALING = ("min_replicas", "target_ongoing_requests", "upscale_delay_s", "downscale_delay_s")


@dataclass(frozen=True)
class Scaling:
    """The number of replicas, under Serve's names. `max_replicas` turns autoscaling on."""

    num_replicas: int | None = None
    min_replicas: int | None = None
    max_replicas: int | None = None
    target_ongoing_requests: int | None = None
    upscale_delay_s: float | None = None
    downscale_delay_s: float | None = None

    def __post_init__(self) -> None:
        if self.max_replicas is None:
            for name in self.autoscaling():
                raise OptionError(f"--{name} is for autoscaling, which needs --max_replicas.")
        elif self.num_replicas is not None:
            raise OptionError("Give --num_replicas for a fixed number, or --max_replicas for autoscaling, not both.")
        elif (self.min_replicas or 0) > self.max_replicas:
            raise OptionError(f"--min_replicas {self.min_replicas} is above --max_replicas {self.max_replicas}.")

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.num_replicas or 1

    def autoscaling(self) -> dict[str, Any]:
        """Returns the options of autoscaling that were given, besides `max_replicas`."""
        return {name: getattr(self, name) for name in _AUTOSCALING if getattr(self, name) is not None}


class ReplicaPlan:
    """The options of the replicas' LLM and of their deployment, made to agree.

    Args:
        llm_options: The keywords of an `LLM`.
        scaling: The number of replicas.
        has_gpus: Whether the cluster has GPUs, which `device="auto"` then takes.

    Raises:
        OptionError: If an option does Ray's job.
    """

    def __init__(self, llm_options: dict[str, Any], scaling: Scaling, has_gpus: bool) -> None:
        args = LlmArgs(**llm_options)
        if args.data_parallel_size > 1:
            raise OptionError("On Ray Serve, --num_replicas takes the place of data_parallel_size.")
        if args.runtime == "demollm":
            raise OptionError("DemoLLM cannot be a replica. Leave runtime unset.")
        self.scaling = scaling
        self._num_ranks = args.tensor_parallel_size
        self._resources = rank_resources(args, has_gpus)
        device = "cuda" if "GPU" in self._resources else "cpu"
        if device == "cpu" and not args.num_threads:
            logger.warning("Each rank reserves one CPU and computes on one thread. --num_threads gives it more.")
        self._batch_size = args.max_batch_size or _DEFAULT_BATCH_SIZES[device]
        # A few wait in the replica, to fill a slot at once. The rest wait in the front, for whichever has room.
        self._max_requests = self._batch_size + self._batch_size // 4 + 1
        if args.scheduling_policy == "priority":  # Serve's queue knows of no priority.
            self._max_requests = ALL_REQUESTS
        self.llm_options = llm_options | {"device": device}
        if self._num_ranks > 1:
            self.llm_options["orchestrator_type"] = "ray"

    def deployment_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "ray_actor_options": {"num_cpus": self._resources["CPU"], "num_gpus": self._resources.get("GPU", 0)},
            "max_ongoing_requests": self._max_requests,
        }
        if self._num_ranks > 1:
            options["placement_group_bundles"] = [self._resources] * self._num_ranks
            options["placement_group_strategy"] = "PACK"
        scaling = self.scaling
        if scaling.max_replicas is None:
            return options | {"num_replicas": scaling.most_replicas}
        defaults = {"min_replicas": 1, "target_ongoing_requests": max(1, self._batch_size // 2)}
        first = {"initial_replicas": scaling.min_replicas or 1}  # One must describe the model.
        autoscaling = defaults | scaling.autoscaling() | first | {"max_replicas": scaling.max_replicas}
        return options | {"autoscaling_config": autoscaling}

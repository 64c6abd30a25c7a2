"""Joins a Ray cluster, and says what a rank reserves there. Importing this does not import Ray."""

import logging
import sys
from importlib.util import find_spec
from typing import Any

from autodeploy.config.llm_args import LlmArgs
from autodeploy.errors import OptionError, describe


def join_cluster() -> Any:
    """Connects this process to a running cluster, unless it is connected, and returns the module `ray`.

    It never starts a cluster, because Ray then asks the metadata addresses of cloud providers.

    Raises:
        OptionError: If Ray is not installed, or there is no cluster.
    """
    if not find_spec("ray"):
        raise OptionError('This needs Ray. Install it with: pip install "autodeploy[ray]"')
    import ray

    if not ray.is_initialized():
        try:
            ray.init(address="auto", logging_level=logging.WARNING)
        except ray.exceptions.AuthenticationError as error:
            raise OptionError(f"Ray needs the cluster's token in RAY_AUTH_TOKEN ({describe(error)}).") from None
        except ConnectionError:
            raise OptionError(
                "No Ray cluster was found. Start one with `ray start --head`, or name one in RAY_ADDRESS."
            ) from None
    return ray


def cluster_has_gpus() -> bool:
    """Whether this process is connected to a cluster that has GPUs now."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.cluster_resources().get("GPU"))


def rank_resources(args: LlmArgs, has_gpus: bool) -> dict[str, int]:
    """Returns the resources of one rank: a CPU for each of its threads, and a GPU unless it runs on the CPU.

    Args:
        args: The options.
        has_gpus: Whether the cluster has GPUs, which `device="auto"` then takes.

    Raises:
        OptionError: If the options name GPUs.
    """
    if args.devices or ":" in args.device:
        raise OptionError('Ray chooses the GPUs. Leave devices unset, and give device="cuda".')
    resources = {"CPU": args.num_threads or 1}
    if args.device == "cuda" or (args.device == "auto" and has_gpus):
        resources["GPU"] = 1
    return resources

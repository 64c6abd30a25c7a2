"""`autodeploy ray-serve`: deploys replicas on a Ray cluster, and runs the server in front of them in this process."""

import argparse
import os
import signal
import socket
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from autodeploy.cli import options, serve, serve_flags
from autodeploy.cli.ray_flags import SCALING
from autodeploy.distributed.ray_cluster import cluster_has_gpus, join_cluster
from autodeploy.errors import DeploymentError, OptionError
from autodeploy.replicas.scaling import ReplicaPlan, Scaling
from autodeploy.serve.settings import ServerSettings

if TYPE_CHECKING:
    from autodeploy import LLM


def run(args: argparse.Namespace) -> int:
    """Serves until a signal comes, and then deletes the replicas."""
    from autodeploy.serve.run import serve as run_server

    serve.set_up_logging(args)
    settings, llm_options, scaling = configure(args)
    name = args.app_name or f"autodeploy-{socket.gethostname()}-{settings.port or os.getpid()}"
    with ExitStack() as stack:
        return run_server(lambda: _deploy(name, settings, llm_options, scaling, stack), settings)


def configure(args: argparse.Namespace) -> tuple[ServerSettings, dict[str, Any], Scaling]:
    """Reads the flags. Returns the server's settings, the keywords of the replicas' `LLM`, and their number."""
    for name in options.given(args, serve_flags.SEVERAL_MODELS):
        raise OptionError(f"--{name} is for `autodeploy serve`. On Ray, each model is an application of its own.")
    if args.custom_module_dirs:
        raise OptionError(
            "--custom_module_dirs does not reach the replicas. Import the package in the worker_process_setup_hook of"
            " a Serve config file's runtime_env."
        )
    scaling = Scaling(**options.given(args, SCALING))
    settings, llm_options = serve.configure(args)
    if settings.enable_sleep_mode or settings.allow_weight_updates:
        raise OptionError("Replicas on Ray Serve cannot sleep or take new weights, since Ray restarts them from files.")
    if llm_options.get("kv_events_config"):
        raise OptionError("kv_events_config is for a router outside the server. On Ray, the front routes by prefix.")
    return settings, llm_options, scaling


def _deploy(
    name: str, settings: ServerSettings, llm_options: dict[str, Any], scaling: Scaling, stack: ExitStack
) -> "LLM":
    """Starts the replicas, and returns the LLM that stands for them. `stack` gets their deletion."""
    join_cluster()
    from ray import serve as ray_serve

    from autodeploy.replicas import deployments
    from autodeploy.replicas.front import FrontLLM

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # While they load, it must still delete them.
    plan = ReplicaPlan(llm_options, scaling, cluster_has_gpus())
    ray_serve.start(proxy_location="Disabled")  # If Serve is not running yet, its proxy would take port 8000.
    stack.callback(ray_serve.delete, name)
    try:
        handle = ray_serve.run(deployments.bind_engine(plan, settings), name=name, route_prefix=None)
    except RuntimeError as error:
        application = ray_serve.status().applications.get(name)
        messages = [deployment.message for deployment in application.deployments.values()] if application else []
        cause = "\n".join([str(error), *messages]).strip().splitlines()[-1]  # The end of the replica's traceback.
        raise DeploymentError(f"The replicas cannot start: {cause}") from None
    return FrontLLM(deployments.HandleReplicas(handle), scaling.most_replicas).as_llm()

"""The application builder for Ray Serve's config files. docs/serving/ray.md describes how to use it."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from autodeploy.cli import commands
from autodeploy.cli.ray_serve import configure
from autodeploy.distributed.ray_cluster import cluster_has_gpus
from autodeploy.errors import OptionError, suggestion
from autodeploy.replicas.scaling import ReplicaPlan

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app"]

_SERVES_OWN = {
    "port": "http_options.port",
    "app_name": "the application's name",
    "probe_port": "the route /-/healthz of the proxy",
    "read_seconds": "http_options.request_timeout_s",
    **dict.fromkeys(["log_level", "log_format", "verbose"], "logging_config"),
}


def build_app(args: Mapping[str, Any]) -> "Application":
    """Builds the Serve application: the deployment `Front` with the HTTP API, over the deployment `Engine`.

    Args:
        args: `model`, and any flags of `autodeploy ray-serve` without their dashes. A flag that may be repeated takes
            a list, one for JSON takes a mapping, and a switch takes true or false.

    Raises:
        OptionError: If a flag is unknown or its value is not valid.
    """
    settings, llm_options, scaling = configure(_parsed(args))
    plan = ReplicaPlan(llm_options, scaling, cluster_has_gpus())
    from autodeploy.replicas.deployments import bind_front  # It imports Ray.

    return bind_front(plan, settings)


def _parsed(args: Mapping[str, Any]) -> Any:
    """Reads the arguments with the command's own parser, so that both take the same."""
    flags = {name.replace("-", "_"): value for name, value in args.items()}
    if not flags.get("model"):
        raise OptionError("The application's args need a model.")
    for name in flags.keys() & _SERVES_OWN.keys():
        raise OptionError(f"In a Serve config file, {_SERVES_OWN[name]} takes the place of {name}.")
    model = str(flags.pop("model"))
    parser = commands.build_parser()
    known = vars(parser.parse_args(["ray-serve", "--", model]))
    words = []
    for name, value in flags.items():
        if name not in known:
            raise OptionError(f"The application has no argument {name!r}.{suggestion(name, known)}")
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, bool):  # The parser thus checks that it is a switch.
                words.append(f"--{name}")
            elif isinstance(item, Mapping):
                words.append(f"--{name}={json.dumps(item)}")
            elif item is not None:
                words.append(f"--{name}={item}")
    try:
        parsed = parser.parse_args(["ray-serve", *words, "--", model])
    except SystemExit:
        raise OptionError("The application's args are not valid. The log above names the flag.") from None
    for name, value in flags.items():
        if value is False:
            setattr(parsed, name, False)
    return parsed

"""`autodeploy triton`: serves the model with Triton Inference Server, through PyTriton."""

import argparse
import os
import re
import signal
import sys
import sysconfig
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from autodeploy.cli import options, serve_flags
from autodeploy.errors import DeploymentError, OptionError, describe

if TYPE_CHECKING:
    from autodeploy.shim.triton import TritonExporter

_PORTS = {"http_port": 8000, "grpc_port": 8001, "metrics_port": 8002}
_MAX_PROMPTS = 1024  # In one request.
_WATCH_SECONDS = 0.2

TRITON_FLAGS: options.Flags = {
    "host": {"default": "127.0.0.1", "help": "the IPv4 address to listen on (default: %(default)s)"},
    **{
        name: {
            "type": serve_flags.port,
            "default": port,
            "metavar": "N",
            "help": f"the port; 0 takes a free one (default: {port})",
        }
        for name, port in _PORTS.items()
    },
    "triton_model_name": {
        "default": "model",
        "metavar": "NAME",
        "help": "what clients call the model (default: model)",
    },
    "instances": {
        "type": options.count,
        "default": 8,
        "metavar": "N",
        "help": "requests that run at once (default: 8)",
    },
    "lora": serve_flags.SETTINGS["lora"],
}


def run(args: argparse.Namespace) -> int:
    """Serves until a signal comes, or Triton or the engine stops."""
    from autodeploy.shim.triton import TritonExporter, tensors

    _check(args)
    pytriton = tensors.import_pytriton()
    exporter = TritonExporter()
    for name, path in args.lora or ():
        exporter.add_lora_models(name, path)
    with ExitStack() as stack:
        with ExitStack() as while_loading:
            ports = _hold_ports(args, while_loading)
            exporter.export(**options.engine_options(args))
            stack.callback(exporter.shutdown)
        server = _make_server(pytriton, exporter, args, ports)
        stack.callback(server.stop)
        try:
            server.run()
        except Exception as error:
            raise DeploymentError(f"Triton did not start ({describe(error)}). Its log above says why.") from error
        http, grpc, metrics = (f"{args.host}:{port}" for port in ports.values())
        banner = f"Serving {args.triton_model_name} at http://{http} and grpc://{grpc}, with http://{metrics}/metrics"
        return _watch(server, exporter, banner)


def _check(args: argparse.Namespace) -> None:
    if not args.host or ":" in args.host:
        raise OptionError(f"--host {args.host!r} must be a name or an IPv4 address. 0.0.0.0 stands for all.")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", args.triton_model_name, re.ASCII):
        raise OptionError(
            "--triton_model_name must be a letter or a digit, followed by more of those, '.', '_' or '-'."
        )
    serve_flags.check_lora_names(args)
    fixed_ports = [getattr(args, name) for name in _PORTS if getattr(args, name) != 0]
    if len(set(fixed_ports)) < len(fixed_ports):
        raise OptionError("--http_port, --grpc_port and --metrics_port must differ.")


def _hold_ports(args: argparse.Namespace, stack: ExitStack) -> dict[str, int]:
    """Binds the ports until `stack` closes, so that one that is taken shows before the model loads."""
    from autodeploy.serve.run import bind

    ports = {}
    for name in _PORTS:
        try:
            sockets = [stack.enter_context(bound) for bound in bind(args.host, getattr(args, name))]
        except OptionError as error:
            raise OptionError(str(error).replace("--port", f"--{name}")) from None
        ports[name] = sockets[0].getsockname()[1]
    return ports


def _make_server(pytriton: Any, exporter: "TritonExporter", args: argparse.Namespace, ports: dict[str, int]) -> Any:
    # Triton's Python backend links to libpython, which pyenv and conda keep where the loader does not look.
    folders = (os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR"))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    addresses = dict.fromkeys(("http_address", "grpc_address", "metrics_address"), args.host)
    server = pytriton.triton.Triton(config=pytriton.triton.TritonConfig(**addresses, **ports))
    # Requests that Triton has batched wait for one another, and fail together. So each gets an instance to itself, and
    # the engine does the batching.
    server.bind(
        model_name=args.triton_model_name,
        infer_func=[exporter.triton_infer_fn] * args.instances,
        inputs=exporter.get_triton_input,
        outputs=exporter.get_triton_output,
        config=pytriton.model_config.ModelConfig(max_batch_size=_MAX_PROMPTS, batcher=None),
    )
    return server


def _watch(server: Any, exporter: "TritonExporter", banner: str) -> int:
    """Returns after a signal, and raises when Triton or the engine has stopped."""
    assert exporter.model
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    print(banner, file=sys.stderr, flush=True)
    while not signals:
        failure = exporter.model.failure
        if failure:
            raise DeploymentError(f"The server ends, because its engine has stopped ({describe(failure)}).")
        if not server.is_alive():
            raise DeploymentError("Triton has stopped. Its log above says why.")
        time.sleep(_WATCH_SECONDS)
    return 0

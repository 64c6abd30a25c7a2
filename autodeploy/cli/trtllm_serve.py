"""`autodeploy trtllm-serve`: runs TensorRT-LLM's own server on this engine."""

import logging
from collections.abc import Callable

from autodeploy.errors import OptionError
from autodeploy.shim.trtllm import hooks, upstream

_OTHER_COMMANDS = ("disaggregated", "disaggregated_mpi_worker", "embeddings", "mm_embedding_serve")


def as_serve(argv: list[str]) -> list[str]:
    """Returns the arguments of trtllm-serve's own `serve` command, which is its default."""
    if argv and argv[0] in _OTHER_COMMANDS:
        raise OptionError(f"`trtllm-serve {argv[0]}` is not supported. Only `serve` is.")
    if argv[:1] == ["serve"]:
        return argv[1:]
    return argv


def run_upstream(argv: list[str], join_launcher: Callable[[], None]) -> int:
    """Runs TensorRT-LLM's command, with our backend as the default."""
    hooks.install()  # On every rank, since importing TensorRT-LLM is a collective call of MPI.
    join_launcher()
    logging.getLogger("autodeploy").setLevel(logging.INFO)
    command = upstream.find("tensorrt_llm.commands.serve:main")
    flags = ["--backend", hooks.BACKEND, *argv]  # A later --backend wins.
    command(["serve", *flags], prog_name="autodeploy trtllm-serve")  # It exits.
    return 0

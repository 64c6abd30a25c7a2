"""`mpirun -n N trtllm-llmapi-launch COMMAND` runs the command on rank 0 alone, and hides MPI from it.

The other processes wait for tasks of TensorRT-LLM's engine. They get none, and our LLM starts ranks of its own.
"""

import logging
import os
from contextlib import suppress
from typing import Any

import psutil

from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

# A job spans hosts if the first variable exceeds the second: Open MPI, MPICH, Slurm.
_SPREAD = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_STEP_NUM_NODES", None),
]


def with_ranks(options: dict[str, Any]) -> dict[str, Any]:
    """As under mpirun, an unstated `world_size` is the size of the job."""
    if not (text := os.environ.get("tllm_mpi_size")):  # noqa: SIM112
        return options
    if not text.isdecimal():
        raise OptionError(f"The variable tllm_mpi_size is {text!r}, and must be the number of ranks.")
    size, spans_hosts = _hidden_job() or (1, False)
    if spans_hosts:
        raise OptionError(
            "This job spans hosts, and trtllm-llmapi-launch lets the command reach only the first. Leave"
            " trtllm-llmapi-launch out: `mpirun -n N autodeploy serve ...` runs on all of them."
        )
    size = max(size, int(text))  # The script counts 1 under MPICH.
    if "world_size" in options or size == 1:
        return options
    world_size = max(1, size // options.get("data_parallel_size", 1))
    logger.info("trtllm-llmapi-launch has %d ranks, so world_size is %d.", size, world_size)
    return options | {"world_size": world_size}


def _hidden_job() -> tuple[int, bool] | None:
    """Its ranks, and whether it spans hosts. The script is an ancestor, and still has the variables that say so."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error, ValueError):
            variables = ancestor.environ()
            for total, here in _SPREAD:
                if total in variables and (here is None or here in variables):
                    count = int(variables[total])
                    return (count, count > int(variables[here])) if here else (1, count > 1)
    return None

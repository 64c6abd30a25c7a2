"""Finds the number of ranks under `mpirun -n N trtllm-llmapi-launch COMMAND`.

That script runs the command on rank 0 alone, and hides MPI from it. The other processes wait for tasks of
TensorRT-LLM's engine. They get none, and this engine starts ranks of its own.
"""

import logging
import os
from contextlib import suppress
from typing import Any

import psutil

from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

# The ranks in all and on this host, under Open MPI and MPICH. Slurm's variable counts hosts instead.
_JOB_SIZE_VARIABLES = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_STEP_NUM_NODES", None),
]


def with_ranks(options: dict[str, Any]) -> dict[str, Any]:
    """Sets `world_size` to the size of the job, as under mpirun, unless it is already set.

    Args:
        options: The keywords for `LLM`. They are returned unchanged outside trtllm-llmapi-launch.

    Raises:
        OptionError: The job spans several hosts, or the script's variable holds no number.
    """
    text = os.environ.get("tllm_mpi_size")  # noqa: SIM112
    if not text:
        return options
    if not text.isdecimal():
        raise OptionError(f"The variable tllm_mpi_size is {text!r}, and must be the number of ranks.")
    size, spans_hosts = _hidden_job()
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


def _hidden_job() -> tuple[int, bool]:
    """Returns the job's number of ranks, or 1 if that is unknown, and whether it spans hosts.

    The script is an ancestor of this process, and still has the launcher's environment variables.
    """
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error, ValueError):
            variables = ancestor.environ()
            for total_name, local_name in _JOB_SIZE_VARIABLES:
                if total_name not in variables:
                    continue
                if local_name is None:
                    num_hosts = int(variables[total_name])
                    return 1, num_hosts > 1
                if local_name in variables:
                    num_ranks = int(variables[total_name])
                    return num_ranks, num_ranks > int(variables[local_name])
    return 1, False

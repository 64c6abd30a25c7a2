"""Checks that all data-parallel replicas have loaded the same model. Each has been verified only against its files."""

import torch
from torch import Tensor

from autodeploy.core.step_input import StepInput
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.errors import DeploymentError
from autodeploy.executor.messages import ReplicaReady
from autodeploy.graph import probe

_NUM_TOKENS = 8


@torch.no_grad()
def fingerprint_logits(loaded_model: LoadedModel) -> Tensor:
    """Returns the logits after a short, fixed prompt. Replicas with the same checkpoint give the same ones."""
    assert loaded_model.source
    graph = loaded_model.source.exported.graph
    if graph and graph.input_scales:
        # Each replica has quantized for itself, and two kinds of CPU may round a few weights differently.
        return graph.sample["top_logprobs"] if graph.sample else graph.expected["float"]
    num_tokens = min(_NUM_TOKENS, loaded_model.config.max_seq_len)
    token_ids = [(7 + 101 * position) % loaded_model.vocab_size for position in range(num_tokens)]
    step = StepInput(loaded_model.config.cache.block_size)
    step.add(token_ids, 0, [0], 1, loaded_model.position_axes)
    program = loaded_model.program
    # Rounded inputs would blow up the small differences between two kinds of CPU.
    logits = program.forward(step, exact=True).to("cpu", copy=True)
    program.forget(0)
    return logits


def check_replica(loaded_model: LoadedModel, logits: Tensor, rank: int, replica: ReplicaReady) -> None:
    """Compares another replica with rank 0's.

    Args:
        loaded_model: Rank 0's replica.
        logits: Its `fingerprint_logits`.
        rank: The driver of the other replica.
        replica: What that has reported.

    Raises:
        DeploymentError: If they differ.
    """
    for name in ("mode", "takes_images", "vocab_size", "weight_dtype"):
        ours = getattr(loaded_model.report, name)
        theirs = getattr(replica.report, name)
        if ours != theirs:
            raise DeploymentError(
                f"The replicas differ: {name} is {ours!r} on rank 0, and {theirs!r} on rank {rank}."
                " Give all hosts the same checkpoint and packages."
            )
    try:
        probe.compare(replica.logits, logits, loaded_model.program.precision)
    except (DeploymentError, RuntimeError):
        raise DeploymentError(
            f"The replicas on ranks 0 and {rank} give different logits. Give all hosts the same checkpoint,"
            " and pin a Hub model with revision."
        ) from None

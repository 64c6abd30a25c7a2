"""Measures how far a program, as it serves, is from the float model: `Report.quantization_error`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from autodeploy.backends.program import Limits, Program
from autodeploy.core.step_input import StepInput
from autodeploy.errors import DeploymentError
from autodeploy.graph import probe
from autodeploy.store.exported_model import ExportedGraph

_TOP_TOKENS = 64  # Of each position, whose logprobs are kept. All others count as one token.


def summarize(token_ids: list[int], logits: Tensor) -> dict[str, Tensor]:
    """Returns an `ExportedGraph.sample`, from a text and the float model's logits at each of its positions."""
    logprobs, ids = _top_logprobs(logits)
    return {"token_ids": torch.tensor(token_ids), "top_ids": ids.int(), "top_logprobs": logprobs}


def measure(graph: ExportedGraph, program: Program, limits: Limits) -> dict[str, float]:
    """Compares the program with the float model: on the graph's sample of text, or without one on its probe.

    For a checkpoint that came quantized, the float model has the dequantized weights.

    Raises:
        DeploymentError: The program's logits are not numbers. No other check runs the kernels that round their inputs.
    """
    if graph.sample:
        steps = _steps(graph.sample["token_ids"].tolist(), limits, graph.probe)
        expected = graph.sample["top_logprobs"]
        ids = graph.sample["top_ids"].long()
    else:
        steps = iter(probe.make_steps(graph.probe, limits.block_size))
        expected, ids = _top_logprobs(graph.expected.get("float", graph.expected["served"]))

    is_always_finite = graph.expected["served"].isfinite().all(0)  # A model may rule some tokens out by itself.
    rows: list[Tensor] = []
    top_tokens = []
    for step in steps:
        logits = program.forward(step)
        logprobs = probe.logprobs(logits)
        if logprobs.isnan().any() or (logits.isneginf() & is_always_finite).any():
            raise DeploymentError("verification failed: with rounded activations, some logits are not finite")
        start = sum(map(len, rows))
        rows.append(logprobs.gather(1, ids[start : start + len(logprobs)]))
        top_tokens.append(logprobs.argmax(-1))
    actual = torch.cat(rows)
    expected = expected[: len(actual)]
    errors = (actual - expected).abs()
    divergences = _with_rest(expected).exp() * (_with_rest(expected) - _with_rest(actual))
    return {
        "kl_divergence": max(0, float(divergences.sum(-1).mean())),
        "mean_logprob_error": float(errors.mean()),
        "max_logprob_error": float(errors.max()),
        "same_top_token": float((torch.cat(top_tokens) == ids[: len(actual), 0]).float().mean()),
    }


def _top_logprobs(logits: Tensor) -> tuple[Tensor, Tensor]:
    values, ids = probe.logprobs(logits).topk(min(_TOP_TOKENS, logits.shape[-1]))
    return values, ids


def _with_rest(logprobs: Tensor) -> Tensor:
    """Appends the logprob of all other tokens together."""
    rest = 1 - logprobs.double().exp().sum(-1, keepdim=True)
    return torch.cat([logprobs.double(), rest.clamp(min=1e-6).log()], -1)


def _steps(token_ids: list[int], limits: Limits, model_probe: probe.Probe) -> Iterator[StepInput]:
    """Yields the steps that score as much of a text as the program holds."""
    token_ids = token_ids[: min(limits.max_seq_len, limits.num_blocks * limits.block_size)]
    block_table = list(range(math.ceil(len(token_ids) / limits.block_size)))
    size = min(limits.max_tokens, limits.max_logit_rows)
    for start in range(0, len(token_ids), size):
        chunk = token_ids[start : start + size]
        step = StepInput(limits.block_size)
        step.add(chunk, start, block_table, len(chunk), model_probe.step_axes)
        model_probe.add_hidden_states(step)
        yield step

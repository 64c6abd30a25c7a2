"""Quantizes a model's weights while its own code runs on some text, so that each is rounded to suit its inputs."""

from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from autodeploy.config.llm_args import LlmArgs
from autodeploy.errors import CheckpointError, OptionError
from autodeploy.factories import ModelFactory
from autodeploy.factories.weight_source import WeightSource
from autodeploy.graph import probe
from autodeploy.graph.lazy_weights import Weight, with_streamed_weights
from autodeploy.loader import quantization_error
from autodeploy.quantization.gptq import InputStatistics
from autodeploy.quantization.quantize import input_scales_for

_SAMPLE_TOKENS = 256
# Above this, the sample has half the length. That serves the weights as well, but estimates their error less well.
_LARGE_MODEL_WEIGHTS = 4e9
# `calibration_text` is cut into pieces of so many tokens, of which so many are used.
PIECE_TOKENS = 512
NUM_PIECES = 32
_CHARACTERS_PER_PIECE = 12 * PIECE_TOKENS  # More than any tokenizer needs for a piece of ordinary text.


class _AllQuantizedError(Exception):
    """Ends a run of the module before its LM head, whose logits would take gigabytes."""


class Calibrator:
    """Quantizes the weights of a model that has just been exported, and keeps what it learns in the graph.

    Args:
        args: The user's options.
        weights: The model.
        check_ranks: Raises if a rank has been lost.
    """

    def __init__(self, args: LlmArgs, weights: WeightSource, check_ranks: Callable[[], None]) -> None:
        graph = weights.exported.graph
        assert graph
        self._args = args
        self._weights = weights
        self._graph = graph
        self._check_ranks = check_ranks
        plan = graph.new_plan()
        self._vocab_size = plan.vocab_size or plan.output.width
        limits = (weights.exported.max_positions, plan.max_positions, PIECE_TOKENS)
        self._max_tokens = min(limit for limit in limits if limit)

    def run(self) -> None:
        """Runs the built-in sample, and then any `calibration_text`.

        Raises:
            OptionError: `calibration_text` is too short, or there is no tokenizer for it.
        """
        pieces = None
        if self._args.calibration_text is not None:
            pieces = self._pieces_of(self._args.calibration_text)
        self._run_sample()
        if pieces is not None:
            self._run_with_feedback(pieces)

    def _run_sample(self) -> None:
        """Runs the float model on a short text. Each matrix is quantized on the way, while it is in memory anyway."""
        graph = self._graph
        weights = self._weights
        token_ids = graph.probe.token_ids[0]
        tokenizer = _own_tokenizer(self._args, weights.factory)
        if tokenizer:
            is_large = weights.exported.num_weights > _LARGE_MODEL_WEIGHTS
            file_name = "short_sample_text.txt" if is_large else "sample_text.txt"
            text = files(__package__).joinpath(file_name).read_text(encoding="utf-8")
            token_ids = self._encode(tokenizer, text)[: min(_SAMPLE_TOKENS, self._max_tokens)] or token_ids
        pending = set(weights.quant_types)

        def quantize(name: str, x: Tensor) -> None:
            if name not in pending:
                return
            pending.remove(name)
            if self._takes_input_scales(name, x):
                graph.input_scales[name] = input_scales_for(x.flatten(0, -2).square().mean(0))
            weights.quantize(name)

        logits = self._run_module(torch.tensor([token_ids]), weights.read_original, quantize)
        if not graph.probe.is_bidirectional:
            graph.sample.update(quantization_error.summarize(token_ids, logits[0]))

    def _run_with_feedback(self, pieces: Tensor) -> None:
        """Quantizes each int4 matrix again, for the inputs that it gets from the matrices quantized before it."""
        weights = self._weights
        pending = set(self._graph.input_scales)
        last: tuple[Tensor, InputStatistics] | None = None

        def quantize(name: str, x: Tensor) -> None:
            nonlocal last
            if name not in pending:
                return
            if last is None or not last[0].equal(x):
                last = (x, InputStatistics(x.flatten(0, -2).to(weights.device)))
            weights.quantize(name, last[1])
            pending.remove(name)
            if not pending:
                raise _AllQuantizedError

        if not pending:
            raise OptionError(f"{self._args.model!r} has no linear layer for calibration_text. Leave it unset.")
        with suppress(_AllQuantizedError):
            self._run_module(pieces, weights.read, quantize)

    def _takes_input_scales(self, name: str, x: Tensor) -> bool:
        if self._weights.quant_types[name] != "int4_nl":
            return False
        shape = self._weights.model_source.model.module.get_parameter(name).shape
        return x.shape[-1] == shape[0 if name in self._graph.transposed else 1]

    def _run_module(
        self, token_ids: Tensor, read: Callable[[str], Weight], before_matmul: Callable[[str, Tensor], None]
    ) -> Tensor:
        def checked_read(name: str) -> Weight:
            self._check_ranks()
            return read(name)

        source = self._weights.model_source
        module = source.model.module
        positions = probe.position_ids(len(token_ids), token_ids.shape[1], self._graph.probe.position_axes)
        with with_streamed_weights(module, checked_read, before_matmul=before_matmul, kernels=self._weights.kernels):
            return source.export_info.forward(module, token_ids, positions)

    def _encode(self, tokenizer: Any, text: str) -> list[int]:
        return [token for token in tokenizer.encode(text, verbose=False) if token < self._vocab_size]

    def _pieces_of(self, text: str) -> Tensor:
        """Returns [pieces, tokens], from all over the text."""
        tokenizer = self._args.tokenizer
        if isinstance(tokenizer, str | None):
            tokenizer = self._weights.factory.init_tokenizer()
        if not tokenizer:
            raise OptionError("calibration_text needs a tokenizer. Name one with tokenizer=...")
        stride = len(text) // NUM_PIECES
        if stride > _CHARACTERS_PER_PIECE:
            text = "\n".join(
                text[start : start + _CHARACTERS_PER_PIECE] for start in range(0, NUM_PIECES * stride, stride)
            )
        token_ids = self._encode(tokenizer, text)
        length = self._max_tokens
        count = len(token_ids) // length
        if count < NUM_PIECES // 4:
            raise OptionError(
                f"calibration_text has {len(token_ids):,} tokens, and needs at least {NUM_PIECES // 4 * length:,}."
                " Give a longer text, or none."
            )
        pieces = torch.tensor(token_ids[: count * length]).view(count, length)
        return pieces[torch.linspace(0, count - 1, min(count, NUM_PIECES)).round().long()]


def _own_tokenizer(args: LlmArgs, factory: ModelFactory) -> Any:
    """Returns the checkpoint's tokenizer, or None. The options for the tokenizer must not change the weights."""
    defaults: dict[str, Any] = {
        "tokenizer": None,
        "tokenizer_revision": None,
        "tokenizer_mode": "auto",
        "tokenizer_kwargs": {},
    }
    if factory.is_builtin and any(getattr(args, name) != value for name, value in defaults.items()):
        factory = args.model_copy(update=defaults).create_factory()
    with suppress(CheckpointError):
        return factory.init_tokenizer()
    return None

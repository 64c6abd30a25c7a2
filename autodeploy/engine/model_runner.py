"""Runs the model for the chunks that were scheduled, and samples from its logits."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autodeploy.backends.program import Program
from autodeploy.engine.input_builder import InputBuilder
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.lora_slots import LoraSlots
from autodeploy.engine.pooling_runner import EmbeddingResult, PoolingRunner
from autodeploy.engine.request import Request
from autodeploy.engine.sampling.sampler import Sampler, SamplerOutput
from autodeploy.engine.sequence import Chunk
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.spec_decode.planner import DraftPlanner
from autodeploy.engine.spec_decode.runner import DraftRunner
from autodeploy.errors import RequestError, as_request_error
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class ModelOutput:
    """The result of one step's forward pass."""

    chunks: list[Chunk[SequenceState]]  # Those that generate, in the order of their rows in `logits`.
    logits: Tensor | None  # [row, token], valid until the next forward pass. None if no chunk generates.
    embeddings: list[EmbeddingResult]  # Of the texts that this step has completed.


class ModelRunner:
    """Does a step's work on the device: it prepares the inputs, runs the program and samples.

    It also owns what a feature keeps on the device: LoRA slots, the vision encoder and the draft model. It does not
    decide what runs, and it does not append tokens, so `Engine` and the executor of `DemoLLM` both use it.

    Args:
        loaded_model: The model.
        may_hold: Whether a sequence whose bitmask is late can sit out steps. Its caller must then use `resume_held`.
    """

    def __init__(self, loaded_model: LoadedModel, may_hold: bool = False) -> None:
        config = loaded_model.config
        self.program = loaded_model.program
        self.lora_slots = LoraSlots(self.program, config.max_loras)
        self.vision_encoder = loaded_model.vision_encoder
        self.draft_planner: DraftPlanner | None = None
        self._model: Program | DraftRunner = self.program
        if config.speculative_config:
            self.draft_planner = DraftPlanner(loaded_model)
            self._model = DraftRunner(loaded_model)
        self._draft_head = self.draft_planner.head if self.draft_planner else None
        self._input_builder = InputBuilder(config.cache.block_size, loaded_model.position_axes, self.lora_slots.slots)
        self._pooling_runner = PoolingRunner(loaded_model, self._input_builder)
        self._rope = loaded_model.long_context_rope
        self._may_hold = may_hold
        self._sampler = Sampler(self.program, may_hold)
        # While this is empty, no step looks through its chunks for texts to embed.
        self._pooling_sequences: set[SequenceState] = set()

    def add_sequence(self, sequence: SequenceState) -> None:
        """Registers a sequence before its first step."""
        if self._rope:
            sequence.follow_rope(self._rope)
        if self._draft_head:
            sequence.lookahead = 1
        if sequence.request.pooling:
            self._pooling_sequences.add(sequence)
        self._sampler.add(sequence)

    def remove_sequence(self, sequence: SequenceState) -> None:
        """Drops what is kept for a sequence that has ended."""
        self._pooling_sequences.discard(sequence)
        self._sampler.remove(sequence)
        if self.draft_planner:
            self.draft_planner.proposer.remove(sequence)

    def forward(self, chunks: list[Chunk[SequenceState]], in_flight: SamplerOutput | None = None) -> ModelOutput:
        """Runs the model. On a GPU it does not wait for the logits.

        Args:
            chunks: What to compute. It may be empty.
            in_flight: The previous step's tokens, if the host has not read them yet. They stay on the device.
        """
        slots = self.lora_slots.slots
        if slots:  # Rows with the same adapter then share the tiles of its matmul.
            chunks = sorted(chunks, key=lambda chunk: slots.get(chunk.sequence.request, 0))
        embeddings: list[EmbeddingResult] = []
        if self._pooling_sequences:
            embeddings = self._pooling_runner.run([chunk for chunk in chunks if chunk.sequence.request.pooling])
            chunks = [chunk for chunk in chunks if not chunk.sequence.request.pooling]
        if not chunks:
            logits = None
        elif in_flight and in_flight.sequences:
            logits = self._model.forward(self._input_builder.build(chunks, in_flight.sequences), in_flight.tokens)
        else:
            logits = self._model.forward(self._input_builder.build(chunks))
        if self._draft_head and chunks:  # It need not see texts to embed, whose blocks have a salt of their own.
            self._draft_head.record(chunks)
        return ModelOutput(chunks, logits, embeddings)

    def collect_late_matchers(self, is_idle: bool) -> list[SequenceState]:
        """Returns the sequences whose matcher was pending, and is done. With `is_idle`, waits a moment for one."""
        bitmask = self._sampler.grammar_bitmask
        if not (bitmask and bitmask.workers):
            return []
        return bitmask.workers.collect(is_idle)

    def resume_held(self, model_output: ModelOutput) -> None:
        """Adds to a step's logits the rows of the held sequences that can be sampled now."""
        bitmask = self._sampler.grammar_bitmask
        resumed = bitmask.resume() if bitmask else None
        if not resumed:
            return
        chunks = [Chunk(each, len(each.token_ids) - 1, len(each.token_ids), 1, 1) for each in resumed]
        model_output.chunks = model_output.chunks + chunks
        with self.program.active():
            logits = torch.stack(list(resumed.values()))
            if model_output.logits is not None:
                logits = torch.cat([self.program.as_tensor(model_output.logits), logits])
        model_output.logits = logits

    def sample(self, model_output: ModelOutput) -> SamplerOutput | None:
        """Samples the next token of each sequence, without waiting for the device. None if there are no logits."""
        if model_output.logits is None:
            return None
        return self._sampler.sample(model_output.logits, model_output.chunks)

    def sample_in_rounds(self, model_output: ModelOutput) -> Iterator[SamplerOutput]:
        """Samples all the tokens of a step. The caller must process each round before it asks for the next.

        Without draft tokens there is one round. Each further round samples the next row of the sequences whose last
        token was the one drafted. A row is thus sampled only once all before it is certain, exactly as it would be in
        a step of its own.
        """
        logits = model_output.logits
        if logits is None:
            return
        yield self._sampler.sample(logits, model_output.chunks)
        if not self.draft_planner:
            return
        sequences = {chunk.sequence for chunk in model_output.chunks}
        while True:
            sequences = {each for each in sequences if each.num_pending_tokens and not each.finish_reason}
            sequences = {each for each in sequences if not each.is_held}
            if not sequences:
                return
            yield self._sampler.sample(logits, model_output.chunks, only=sequences)

    def propose_draft_tokens(self, running: Collection[SequenceState]) -> None:
        """Gives the running sequences their draft tokens for the next step, if speculative decoding is on."""
        if self.draft_planner:
            self.draft_planner.propose(running)

    def reuse_image_features(self, request: Request) -> None:
        """Gives a new request's images the features that the vision encoder has cached."""
        if request.mm_inputs and self.vision_encoder:
            self.vision_encoder.fill_from_cache(request.mm_inputs.tiles)

    def encode_next_tile(self, request: Request, position: int, seconds: float | None = None) -> None:
        """Encodes one of the image tiles that the request's tokens from `position` on need.

        With `seconds`, the encoder may pause after that time. The next call must then be for the same request.

        Raises:
            RequestError: If the vision encoder fails.
        """
        if not (request.mm_inputs and self.vision_encoder):
            return
        try:
            self.vision_encoder.encode_next(request.mm_inputs.unencoded_tiles(position), seconds)
        except RequestError:
            raise
        except Exception as error:
            raise as_request_error(error, "The vision encoder") from error

    def reset(self) -> None:
        """Forgets all sequences, whatever state an exception has left them in. Adapters stay loaded."""
        self._sampler = Sampler(self.program, self._may_hold)
        self._pooling_sequences.clear()
        self.lora_slots.release_all()

    def close(self) -> None:
        """Drops everything that holds memory on the device."""
        self.reset()
        self.vision_encoder = None
        if self.draft_planner:
            self.draft_planner.proposer.close()
        self.program.close()

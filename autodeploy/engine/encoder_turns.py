"""Shares the device between the vision encoder and the engine's steps."""

from autodeploy.config.engine_config import EngineConfig
from autodeploy.engine.fair_scheduler import FairScheduler
from autodeploy.engine.model_runner import ModelRunner
from autodeploy.engine.output_processor import OutputProcessor
from autodeploy.engine.scheduler import Scheduler
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.errors import RequestError

_SECONDS_ALONE = 0.02  # A turn while no sequence runs, and so the longest that a new request waits for it.
# So many tokens of a prompt take about twice as long as a step that only decodes.
_CPU_PROMPT_TOKENS = 16
_GPU_PROMPT_TOKENS = 512


class EncoderTurns:
    """Gives the vision encoder a turn after each step, which is about as long as that step."""

    def __init__(
        self,
        config: EngineConfig,
        scheduler: Scheduler[SequenceState],
        runner: ModelRunner,
        output_processor: OutputProcessor,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._output_processor = output_processor
        self._paused: tuple[SequenceState, int] | None = None  # What was stalled when the current tile was begun.
        if isinstance(scheduler, FairScheduler):
            scheduler.image_tokens_beside_decodes = _CPU_PROMPT_TOKENS if config.device == "cpu" else _GPU_PROMPT_TOKENS

    def take_turn(self, step_seconds: float | None) -> None:
        """Works on one tile for a sequence that waits for its images. `step_seconds` is None after an empty step."""
        self.drop_unwanted_tile()
        stalled = self._paused or self._scheduler.stalled
        if stalled is None:
            return
        sequence, position = stalled
        state = self._output_processor.requests.get(sequence.request.id)
        if state is None:
            return
        try:
            self._runner.encode_next_tile(state.request, position, step_seconds or _SECONDS_ALONE)
        except RequestError as error:
            self._output_processor.fail(state, error)
            self._output_processor.flush()
        encoder = self._runner.vision_encoder
        self._set_paused(stalled if encoder and encoder.is_paused else None)

    def drop_unwanted_tile(self) -> None:
        """Gives up the tile that the encoder has begun, if its request has ended."""
        if self._paused and self._paused[0].request.id not in self._output_processor.requests:
            assert self._runner.vision_encoder
            self._runner.vision_encoder.drop_paused()
            self._set_paused(None)

    def _set_paused(self, stalled: tuple[SequenceState, int] | None) -> None:
        self._paused = stalled
        if isinstance(self._scheduler, FairScheduler):
            self._scheduler.is_encoding = stalled is not None

"""The engine's step: schedule, run the model, and process its outputs."""

import time
from collections import OrderedDict

from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.encoder_turns import EncoderTurns
from autodeploy.engine.fair_scheduler import FairScheduler
from autodeploy.engine.kv_events import KvEvents
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.model_runner import ModelOutput, ModelRunner
from autodeploy.engine.output_processor import OutputProcessor
from autodeploy.engine.parallel_sampling import ParallelSampling
from autodeploy.engine.priority_scheduler import PriorityScheduler
from autodeploy.engine.request import Request
from autodeploy.engine.request_state import RequestState
from autodeploy.engine.sampling.sampler import SamplerOutput
from autodeploy.engine.scheduler import Scheduler
from autodeploy.engine.sequence import Chunk
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.state_cache import StateCache
from autodeploy.engine.stats import StatsRecorder
from autodeploy.engine.windowed_pages import WindowedPages
from autodeploy.errors import RequestError

_MIN_ADDED_PER_STEP = 256  # Sequences. It is also at least a batch.
_SCHEDULERS: dict[str, type[Scheduler[SequenceState]]] = {
    "fair": FairScheduler,
    "fcfs": Scheduler,
    "priority": PriorityScheduler,
}


class Engine:
    """Serves requests on one loaded model, a step at a time.

    It is not thread-safe: one thread makes all calls. An error in the work for one request fails that request alone.
    An error that leaves `step` means that the engine is of no further use.
    """

    def __init__(self, loaded_model: LoadedModel) -> None:
        config = loaded_model.config
        # A draft continues the tokens of the step before, so those must have been read.
        assert config.disable_overlap_scheduler or not config.speculative_config
        self.config = config
        self.program = loaded_model.program
        states: StateCache[SequenceState] | None = None
        if loaded_model.is_recurrent and (config.cache.enable_block_reuse or config.speculative_config):
            states = StateCache(config.num_state_slots, config.cache.block_size, config.cache.enable_block_reuse)
        groups = config.layer_groups
        pool = BlockPool(loaded_model.num_pages)
        windowed = WindowedPages(pool, config.cache.block_size, groups.count, groups.window) if groups else None
        scheduler_type = _SCHEDULERS[config.scheduling_policy]
        self.scheduler: Scheduler[SequenceState] = scheduler_type(
            pool,
            config.cache.block_size,
            loaded_model.budget,
            enable_block_reuse=config.cache.enable_block_reuse,
            enable_chunked_prefill=config.enable_chunked_prefill,
            window=loaded_model.window,
            spare_ratio=config.spare_blocks_ratio,
            states=states,
            windowed=windowed,
        )
        self._kv_events = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            self._kv_events = KvEvents(config.kv_events_config, config.cache.block_size)
            self.scheduler.on_cached = self._kv_events.on_cached
            pool.on_evicted = self._kv_events.on_evicted
        self.runner = ModelRunner(loaded_model, may_hold=True)
        self.output_processor = OutputProcessor(config, self.runner, self.scheduler)
        self.stats = StatsRecorder(config, self.scheduler, self.runner, self.output_processor)
        self._parallel_sampling = ParallelSampling(config, self.scheduler, self.runner, self.output_processor)
        self._encoder_turns = EncoderTurns(config, self.scheduler, self.runner, self.output_processor)
        self.refusal: str | None = None  # While it is set, each new request fails for this reason.
        self._backlog: OrderedDict[int, Request] = OrderedDict()  # What `add_all` has left for later steps, by id.
        self._in_flight: SamplerOutput | None = None  # With overlap: the last step's tokens, which are not read yet.

    @property
    def requests(self) -> dict[int, RequestState]:
        """The requests that have not ended, by id."""
        return self.output_processor.requests

    @property
    def has_work(self) -> bool:
        return bool(self.output_processor.requests or self._in_flight or self._backlog)

    def step(self) -> None:
        """Advances the running requests by one forward pass, and sends their callers what is new."""
        start_time = time.perf_counter()
        self.stats.start_step()
        chunks = self._schedule()
        self.publish_kv_events()
        if self.config.disable_overlap_scheduler:
            self._run(chunks)
        else:
            self._run_overlapped(chunks)
        self.stats.record_step(chunks)
        # After the stats, so that a caller who sees its request end also finds the record of that step.
        self.output_processor.flush()
        self._encoder_turns.take_turn(time.perf_counter() - start_time if chunks else None)
        if self._backlog:
            self._add_some(self._backlog)

    def publish_kv_events(self) -> None:
        """Tells the subscribers, if there may be any, how the prefix cache has changed."""
        if self._kv_events:
            self._kv_events.flush()

    def _schedule(self) -> list[Chunk[SequenceState]]:
        self._enqueue_lora_requests()
        self._parallel_sampling.rebalance()
        self.runner.propose_draft_tokens(self.scheduler.running)
        return self.scheduler.schedule()

    def _run(self, chunks: list[Chunk[SequenceState]]) -> None:
        """Runs the chunks, and waits for their tokens."""
        model_output = self.runner.forward(chunks)
        self.output_processor.process_embeddings(model_output.embeddings)
        self._catch_up_with_matchers(model_output)
        for sampled in self.runner.sample_in_rounds(model_output):
            self.output_processor.process_tokens(sampled)

    def _run_overlapped(self, chunks: list[Chunk[SequenceState]]) -> None:
        """Launches the chunks, and processes the previous step's tokens while the device is busy with them.

        Sampling comes last, because penalties and grammars need the previous token on the host.
        """
        model_output = self.runner.forward(chunks, self._in_flight)
        self.output_processor.process_embeddings(model_output.embeddings)
        if self._in_flight:
            self.output_processor.process_tokens(self._in_flight)
            self._in_flight = None  # Frees its buffers for the sampler.
        self._catch_up_with_matchers(model_output)
        self._in_flight = self.runner.sample(model_output)

    def _catch_up_with_matchers(self, model_output: ModelOutput) -> None:
        """Ends or resumes the sequences whose grammar matcher was late, and is done by now."""
        late_sequences = self.runner.collect_late_matchers(is_idle=not model_output.chunks)
        self.output_processor.process_late_matchers(late_sequences)
        self.runner.resume_held(model_output)

    def add(self, request: Request) -> None:
        """Queues a request. Its outputs go to `request.send`, and the last one has `finished` set."""
        state = self.output_processor.add(request)
        with self.output_processor.fail_on_error(state):
            if self.refusal:
                raise RequestError(self.refusal)
            self.runner.reuse_image_features(request)
            self.runner.add_sequence(state.make_sequence())
            if request.adapter:
                self.runner.lora_slots.wait_for_slot(request)
            else:
                self._parallel_sampling.enqueue(state)
        self.output_processor.flush()

    def add_all(self, requests: list[Request]) -> None:
        """Queues requests. Of very many, most are added between later steps, so that the running ones keep moving."""
        left = OrderedDict((request.id, request) for request in requests)
        self._add_some(left)
        self._backlog |= left

    def _add_some(self, requests: OrderedDict[int, Request]) -> None:
        """Adds the first few of these requests, and removes them."""
        num_left = max(_MIN_ADDED_PER_STEP, self.scheduler.budget.sequences)
        while requests and num_left > 0:
            _, request = requests.popitem(last=False)
            self.add(request)
            num_left -= request.params.num_sequences

    def _enqueue_lora_requests(self) -> None:
        """Passes on to the scheduler the waiting requests whose adapter can have a slot now."""
        lora_slots = self.runner.lora_slots
        while request := lora_slots.next_ready():
            state = self.requests[request.id]
            with self.output_processor.fail_on_error(state):
                lora_slots.acquire(request)
                self._parallel_sampling.enqueue(state)

    def abort(self, request_id: int) -> None:
        """Ends a request now with what it has generated. An id that is not open is ignored."""
        if request_id in self._backlog:
            self.add(self._backlog.pop(request_id))
        self.output_processor.abort(request_id)
        self._encoder_turns.drop_unwanted_tile()
        self.output_processor.flush()

    def close(self) -> None:
        """Drops everything that holds memory on the device."""
        self._in_flight = None
        self.runner.close()
        if self._kv_events:
            self._kv_events.close()

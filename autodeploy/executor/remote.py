"""Carries requests to a replica whose engine runs on another rank, and their outputs back. Both sides are here."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from cachetools import LRUCache

from autodeploy.config.sampling_params import SamplingParams
from autodeploy.core.counters import Counters
from autodeploy.core.outputs import EngineOutput
from autodeploy.distributed.client import ControlClient
from autodeploy.distributed.control import ControlGroup
from autodeploy.distributed.dispatcher import Dispatcher
from autodeploy.engine.commands import Command, WakeUpError
from autodeploy.engine.detokenizer import Decoder
from autodeploy.engine.request import Request
from autodeploy.engine.structured_output.grammar import GrammarCompiler
from autodeploy.errors import AutoDeployError, RequestError
from autodeploy.executor.local import LocalExecutor
from autodeploy.executor.messages import (
    Abort,
    CommandsDone,
    DrainStats,
    Output,
    QueueCommand,
    ReadCounters,
    RemoteRequest,
    RunCommands,
    Stats,
    Submit,
)
from autodeploy.ops.lora import Adapter

# Each side has an LRU cache of this size, and uses the same LoRA adapters in the same order. So rank 0 knows which ones
# the replica still has.
_CACHED_ADAPTERS = 32
_STATS_POLL_SECONDS = 0.02


class RemoteExecutor:
    """The `GenerationExecutor` on rank 0 that stands for another replica. `control` holds only that one's driver."""

    def __init__(self, control: ControlGroup) -> None:
        self._control = control
        self._callbacks: dict[int, Callable[[EngineOutput], None]] = {}  # Of the requests that are owed a final output.
        self._lock = threading.RLock()
        self._stats_lock = threading.Lock()
        self._stopped = False
        self._sent_adapters: LRUCache[bytes, bool] = LRUCache(_CACHED_ADAPTERS)
        self._commands_done: Future[None] | None = None
        dispatcher = Dispatcher()
        dispatcher.add(Output, self._deliver)
        dispatcher.add(CommandsDone, lambda message: self._end_commands(message.error))
        control.on_notification(dispatcher)
        control.on_failure(self._fail_all)

    @property
    def failure(self) -> BaseException | None:
        return self._control.failure

    def submit(self, requests: list[Request]) -> None:
        with self._lock:
            self._check_running()
            self._callbacks |= {request.id: request.send for request in requests}
            try:
                self._control.broadcast_async(Submit([self._to_remote(request) for request in requests]))
            except BaseException:  # Ctrl-C too. The replica may not have got the adapters.
                self._sent_adapters = LRUCache(_CACHED_ADAPTERS)
                raise

    def _check_running(self) -> None:
        self._control.check()
        if self._stopped:
            raise RuntimeError("The LLM was shut down. Make a new LLM.")

    def run_when_idle(self, commands: Collection[Command]) -> Callable[[], None]:
        """Its caller makes one call at a time, on a thread that Ctrl-C does not reach."""
        for command in commands:  # One by one, so that only one is being copied.
            self._control.broadcast(QueueCommand(command))
        with self._lock:
            self._check_running()
            self._commands_done = Future()
            self._control.broadcast_async(RunCommands())  # It follows the requests that were submitted before.
            return self._commands_done.result

    def _end_commands(self, error: Exception | None) -> None:
        with self._lock:
            done = self._commands_done
            self._commands_done = None
        if done and error:
            done.set_exception(error)
        elif done:
            done.set_result(None)

    def _to_remote(self, request: Request) -> RemoteRequest:
        adapter = request.adapter
        if adapter:
            digest = adapter.digest
            if digest in self._sent_adapters:
                adapter = None
            self._sent_adapters[digest] = True
        return to_remote(request, adapter)

    def _deliver(self, message: Output) -> None:
        with self._lock:
            if message.output.finished:
                send = self._callbacks.pop(message.request_id, None)
            else:
                send = self._callbacks.get(message.request_id)
            if send:
                send(message.output)

    def _fail_all(self, cause: AutoDeployError | str) -> None:
        with self._lock:
            self._stopped = True
            self._end_commands(cause if isinstance(cause, Exception) else RuntimeError(cause))
            for request_id in list(self._callbacks):
                failure = RequestError(str(cause))
                if isinstance(cause, Exception):
                    failure.__cause__ = cause
                self._deliver(Output(request_id, EngineOutput(finished=True, error=failure)))

    def abort(self, request_id: int) -> None:
        if not self._control.failure:
            self._control.broadcast_async(Abort(request_id))

    def counters(self) -> Counters | None:
        if self._stopped:
            return None
        with self._stats_lock:
            self._control.broadcast_async(ReadCounters())
            (counters,) = self._control.collect_replies(Counters, use_timeout=False).values()
        return counters

    def drain_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self._stopped:
            with self._stats_lock:
                self._control.broadcast_async(DrainStats())
                replies = self._control.collect_replies(Stats, use_timeout=False)
            records = [record for reply in replies.values() for record in reply.records]
            if records or not self._callbacks or time.monotonic() >= deadline:
                return records
            time.sleep(_STATS_POLL_SECONDS)
        return []

    def shutdown(self) -> None:
        self._fail_all("The LLM was shut down.")
        self._control.close()


def to_remote(request: Request, adapter: Adapter | None) -> RemoteRequest:
    """Returns a request as it travels to a replica. `adapter` is the request's, or None to send only its digest."""
    return RemoteRequest(
        id=request.id,
        prompt=request.prompt,
        params=_without_lists(request.params),
        max_length=request.max_length,
        salt=request.salt,
        streaming=request.streaming,
        needs_text=request.decoder is not None,
        end_ids=request.end_ids,
        stop_ids=request.stop_ids,
        stop_words=request.stop_words,
        bad_words=request.bad_words,
        bias=request.bias,
        mm_inputs=request.mm_inputs,
        grammar_source=request.grammar.lark if request.grammar else None,
        adapter_digest=request.adapter.digest if request.adapter else None,
        adapter=adapter,
        pooling=request.pooling,
        is_bidirectional=request.is_bidirectional,
        token_types=request.token_types,
    )


def from_remote(
    remote: RemoteRequest,
    send: Callable[[EngineOutput], None],
    decoder: Decoder | None,
    grammars: GrammarCompiler,
    adapter: Adapter | None,
) -> Request:
    """Returns the request for a replica's engine. The other arguments are what the replica has of its own."""
    grammar = None
    if remote.grammar_source:
        grammar = grammars.compile_lark(remote.grammar_source)  # The sender has found that it compiles.
    return Request(
        id=remote.id,
        prompt=remote.prompt,
        params=remote.params,
        max_length=remote.max_length,
        salt=remote.salt,
        streaming=remote.streaming,
        send=send,
        decoder=decoder.for_request(remote.params) if remote.needs_text and decoder else None,
        end_ids=remote.end_ids,
        stop_ids=remote.stop_ids,
        stop_words=remote.stop_words,
        bad_words=remote.bad_words,
        bias=remote.bias,
        mm_inputs=remote.mm_inputs,
        grammar=grammar,
        adapter=adapter,
        pooling=remote.pooling,
        is_bidirectional=remote.is_bidirectional,
        token_types=remote.token_types,
    )


def _without_lists(params: SamplingParams) -> SamplingParams:
    """Returns the params without the fields that a `RemoteRequest` holds in another form."""
    return replace(
        params, stop=None, stop_token_ids=None, bad=None, bad_token_ids=None, embedding_bias=None, guided_decoding=None
    )


class ReplicaServer:
    """The replica's side of a `RemoteExecutor`. It hands rank 0's requests to the engine on this rank."""

    def __init__(
        self, client: ControlClient, executor: LocalExecutor, decoder: Decoder | None, grammars: GrammarCompiler
    ) -> None:
        self._client = client
        self._executor = executor
        self._decoder = decoder
        self._grammars = grammars
        self._adapters: LRUCache[bytes, Adapter] = LRUCache(_CACHED_ADAPTERS)
        self._commands: list[Command] = []

    def serve(self) -> None:
        """Handles commands until rank 0 disconnects."""
        self._executor.on_failure = partial(self._client.report_error, ends_job=True)
        self._client.count_progress = self._executor.progress
        dispatcher = Dispatcher()
        dispatcher.add(Submit, self._submit)
        dispatcher.add(Abort, self._abort)
        dispatcher.add(ReadCounters, lambda _: self._client.reply(self._executor.counters()))
        dispatcher.add(DrainStats, self._drain_stats)
        dispatcher.add(QueueCommand, lambda queued: self._commands.append(queued.command))
        dispatcher.add(RunCommands, self._run_commands)
        for command in self._client.commands():
            dispatcher.dispatch(command)

    def _submit(self, command: Submit) -> None:
        self._executor.submit([self._from_remote(request) for request in command.requests])

    def _abort(self, command: Abort) -> None:
        self._executor.abort(command.request_id)

    def _drain_stats(self, command: DrainStats) -> None:
        self._client.reply(Stats(self._executor.drain_stats(0)))

    def _run_commands(self, command: RunCommands) -> None:
        self._executor.start_commands(self._commands).add_done_callback(self._report_commands)
        self._commands = []

    def _report_commands(self, done: Future[None]) -> None:
        error = done.exception()
        if isinstance(error, WakeUpError | None):  # Any other has stopped the engine, which rank 0 learns of anyway.
            self._client.notify(CommandsDone(error))

    def _from_remote(self, remote: RemoteRequest) -> Request:
        send = partial(self._send_output, remote.id)
        return from_remote(remote, send, self._decoder, self._grammars, self._adapter_of(remote))

    def _adapter_of(self, remote: RemoteRequest) -> Adapter | None:
        digest = remote.adapter_digest
        if digest is None:
            return None
        if digest not in self._adapters:
            assert remote.adapter, "The two sides' caches of adapters differ."
            self._adapters[digest] = remote.adapter
        return self._adapters[digest]

    def _send_output(self, request_id: int, output: EngineOutput) -> None:
        if not self._executor.failure:  # Rank 0 learns of that once, with its cause.
            self._client.notify(Output(request_id, output))

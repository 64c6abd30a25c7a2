"""A replica: an engine that takes its requests from the front."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.core import Engine
from autodeploy.engine.request import Request, RequestBuilder
from autodeploy.errors import (
    CheckpointError,
    InvalidRequestError,
    OptionError,
    PromptTooLongError,
    RequestError,
    describe,
)
from autodeploy.executor import startup
from autodeploy.executor.local import LocalExecutor
from autodeploy.executor.messages import RemoteRequest
from autodeploy.executor.remote import from_remote
from autodeploy.llmapi.lora_manager import LoraManager
from autodeploy.llmapi.result import OutputQueue
from autodeploy.replicas.errors import ReplicaLostError
from autodeploy.replicas.messages import AdapterPath, ModelDescription, ModelLimits

# Between their first and last outputs, all streams yield at the same ticks, so that one message holds them.
_TICK_SECONDS = 0.025
_BUSY_TICK_SECONDS = 0.1  # The front, and Serve's proxy, pay for each piece of each stream.
_BUSY_STREAMS = 8


class Replica:
    """Loads a model, and runs the front's requests on it. One event loop calls its methods.

    Args:
        options: The keywords of an `LLM` that has one replica.
        on_failure: Is called on the engine's thread with the error that has stopped it.
    """

    def __init__(self, options: dict[str, Any], on_failure: Callable[[BaseException], None]) -> None:
        started = startup.start(options)
        model = started.loaded_model
        args = model.config.fill_in(started.args)
        self._cluster = started.cluster
        self.description = ModelDescription(
            identity=repr((args.model, args.revision, args.tokenizer, args.tokenizer_revision, model.vocab_size)),
            args=args,
            report=model.report,
            limits=ModelLimits.of(model),
            tokenizer=started.tokenizer,
            input_processor=started.input_processor,
            eos_token_ids=started.eos_token_ids,
            sampling_defaults=started.sampling_defaults,
        )
        self._builder = RequestBuilder(model, started.tokenizer, started.eos_token_ids)
        self._adapters = LoraManager(args.lora_config, model.source)
        self._executor = LocalExecutor(Engine(model))
        self._executor.on_failure = on_failure
        if self._cluster:
            self._cluster.on_failure(self._executor.fail)
        self._request_ids = itertools.count(1)
        self._num_streams = 0
        self._progress: int | None = None
        self._progress_time = time.monotonic()

    async def generate(
        self, identity: str, remote: RemoteRequest, adapter: AdapterPath | None
    ) -> AsyncGenerator[list[EngineOutput], None]:
        """Runs a request, and yields its outputs. If the caller stops iterating, the request is aborted.

        Args:
            identity: That of the description from which the front has made the request.
            remote: The request.
            adapter: Its LoRA adapter.

        Raises:
            ReplicaLostError: If the engine has stopped.
        """
        loop = asyncio.get_running_loop()
        queue = OutputQueue()
        finished: asyncio.Future[None] = loop.create_future()

        def send(output: EngineOutput) -> None:
            queue.put(output)
            if output.finished:
                with suppress(RuntimeError):  # An aborted request may outlive the loop, and must not stop the engine.
                    loop.call_soon_threadsafe(finished.set_result, None)

        build = partial(self._build, identity, replace(remote, id=next(self._request_ids)), adapter, send)
        is_slow = adapter or remote.grammar_source or remote.mm_inputs
        try:
            request = await asyncio.to_thread(build) if is_slow else build()
        except RequestError as error:
            yield [EngineOutput(finished=True, error=error)]
            return
        try:
            self._executor.submit([request])
        except RuntimeError as error:
            raise ReplicaLostError(str(error)) from None
        self._num_streams += request.streaming
        try:
            while True:
                await queue.ready()
                outputs = [queue.updates.popleft() for _ in range(len(queue.updates))]
                self._check_engine()
                yield outputs
                if outputs[-1].finished:
                    return
                tick = _BUSY_TICK_SECONDS if self._num_streams > _BUSY_STREAMS else _TICK_SECONDS
                await asyncio.wait([finished], timeout=tick - loop.time() % tick)
        finally:
            self._num_streams -= request.streaming
            if not queue.closed:
                self._executor.abort(request.id)

    def _build(
        self, identity: str, remote: RemoteRequest, adapter: AdapterPath | None, send: Callable[[EngineOutput], None]
    ) -> Request:
        """Completes a request with what only a replica has."""
        if identity != self.description.identity:
            raise RequestError("The replicas now run another model than this server has started with. Try again later.")
        builder = self._builder
        request = from_remote(remote, send, builder.decoder, builder.grammars, adapter=None)
        max_seq_len = builder.config.max_seq_len  # It depends on the node's memory, unless the options give it.
        limit = builder.max_embedding_tokens if request.pooling else max_seq_len - (request.params.min_tokens or 1)
        if len(request.prompt) > limit:
            raise PromptTooLongError(
                f"The prompt has {len(request.prompt)} tokens, and one replica has memory for only {max(limit, 0)}."
                " Set max_seq_len, so that all have the same."
            )
        if not request.pooling:
            request.max_length = min(request.max_length, max_seq_len)
        if remote.mm_inputs:
            request.mm_inputs = builder.multimodal.build_inputs(
                request.prompt, remote.mm_inputs.module_inputs, request.salt
            )
        if adapter:
            try:
                request.adapter = self._adapters.get(adapter.path)
            except (OptionError, CheckpointError) as error:
                raise InvalidRequestError(str(error)) from None
            request.salt += request.adapter.digest  # The front's salt has only the path, whose files may change.
        return request

    async def check_adapter(self, path: str) -> OptionError | CheckpointError | None:
        """Reads an adapter, and returns what is wrong with it."""
        try:
            await asyncio.to_thread(self._adapters.get, path)
        except (OptionError, CheckpointError) as error:
            return error
        return None

    def counters(self) -> dict[str, int]:
        """Returns the fields of the engine's `Counters`, or nothing once it has stopped."""
        counters = self._executor.counters()
        return asdict(counters) if counters else {}

    def drain_stats(self) -> list[dict[str, Any]]:
        return self._executor.drain_stats(0)

    def check_health(self) -> None:
        """Raises `ReplicaLostError` if the engine has stopped, or has work and has taken no step for `rank_timeout`."""
        self._check_engine()
        progress = self._executor.progress()
        now = time.monotonic()
        if progress is None or progress != self._progress:
            self._progress = progress
            self._progress_time = now
        timeout = self.description.args.rank_timeout
        if now - self._progress_time > timeout:
            raise ReplicaLostError(f"The engine has taken no step within rank_timeout={timeout:g} s.")

    def _check_engine(self) -> None:
        if self._executor.failure:
            raise ReplicaLostError(f"The engine has stopped ({describe(self._executor.failure)}).")

    def close(self) -> None:
        """Frees the model, and ends its ranks."""
        self._executor.shutdown()
        if self._cluster:
            self._cluster.close()

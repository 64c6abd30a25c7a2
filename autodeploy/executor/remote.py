"""A replica whose engine runs on another rank, from both sides."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from autodeploy.config.sampling_params import SamplingParams
from autodeploy.core.outputs import CompletionOutput, EngineOutput, Logprob
from autodeploy.distributed import serialization
from autodeploy.distributed.control import ControlClient, ControlGroup
from autodeploy.engine.detokenizer import Decoder
from autodeploy.engine.multimodal.inputs import MultimodalInputs, Tile
from autodeploy.engine.request import Request
from autodeploy.engine.structured_output.grammar import GrammarCompiler
from autodeploy.errors import AutoDeployError, RequestError
from autodeploy.executor.local import LocalExecutor
from autodeploy.ops.lora import Adapter
from autodeploy.ops.pooling import PoolingState

serialization.allow(
    Request, PoolingState, SamplingParams, MultimodalInputs, Tile, EngineOutput, CompletionOutput, Logprob
)
_KEPT_ADAPTERS = 32


class _RecentAdapters:
    """Both sides see the same adapters in the same order, so each knows which need not travel again."""

    def __init__(self) -> None:
        self._by_digest: dict[bytes, Adapter] = {}

    def exchange(self, adapter: Adapter) -> Adapter | None:
        """The one that came earlier with its digest, if that is still kept."""
        known = self._by_digest.pop(adapter.digest, None)
        self._by_digest[adapter.digest] = known or adapter
        if len(self._by_digest) > _KEPT_ADAPTERS:
            del self._by_digest[next(iter(self._by_digest))]
        return known


class RemoteExecutor:
    """Rank 0's side. The control group is that replica's driver alone."""

    def __init__(self, control: ControlGroup) -> None:
        self._control = control
        self._open: dict[int, Callable[[EngineOutput], None]] = {}
        self._lock = threading.RLock()
        self._asking = threading.Lock()
        self._stopped = False
        self._sent = _RecentAdapters()
        control.on_note = lambda rank, note: self._deliver(*note)
        control.on_failure(self._fail_all)

    @property
    def failure(self) -> BaseException | None:
        return self._control.failure

    def submit(self, requests: list[Request]) -> None:
        with self._lock:
            self._control.check()
            if self._stopped:
                raise RuntimeError("The LLM was shut down. Make a new LLM.")
            self._open |= {request.id: request.send for request in requests}
            try:
                self._control.post({"order": "submit", "requests": [self._portable(request) for request in requests]})
            except BaseException:  # Ctrl-C too. The replica may not have got the adapters.
                self._sent = _RecentAdapters()
                raise

    def _portable(self, request: Request) -> Any:
        """Without its functions, which the other side has of its own. The bias is a tensor already."""
        unset: dict[str, Any] = {"send": None, "decoder": bool(request.decoder)}
        unset["grammar"] = request.grammar and request.grammar.lark
        if request.adapter and self._sent.exchange(Adapter(request.adapter.digest, {})):
            unset["adapter"] = Adapter(request.adapter.digest, {})
        return replace(request, params=replace(request.params, embedding_bias=None, guided_decoding=None), **unset)

    def _deliver(self, request_id: int, update: EngineOutput) -> None:
        with self._lock:
            if send := self._open.pop(request_id, None) if update.finished else self._open.get(request_id):
                send(update)

    def _fail_all(self, cause: AutoDeployError | str) -> None:
        with self._lock:
            self._stopped = True
            for request_id in list(self._open):
                failure = RequestError(str(cause))
                failure.__cause__ = cause if isinstance(cause, Exception) else None
                self._deliver(request_id, EngineOutput(finished=True, error=failure))

    def abort(self, request_id: int) -> None:
        if not self._control.failure:
            self._control.post({"order": "abort", "id": request_id})

    def drain_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self._stopped:
            with self._asking:
                self._control.post({"order": "stats"})
                records = [record for answer in self._control.answers(patient=True).values() for record in answer]
            if records or not self._open or time.monotonic() >= deadline:
                return records
            time.sleep(0.02)
        return []

    def shutdown(self) -> None:
        self._fail_all("The LLM was shut down.")
        self._control.close()


def serve_requests(
    orders: ControlClient, executor: LocalExecutor, decoder: Decoder | None, grammars: GrammarCompiler
) -> None:
    """The replica's side, until rank 0 hangs up."""

    def send(request_id: int, update: EngineOutput) -> None:
        if not executor.failure:  # Rank 0 hears of that once, with its cause.
            orders.note((request_id, update))

    executor.on_failure, orders.progress = partial(orders.report, ends_job=True), executor.progress
    received = _RecentAdapters()
    for order in orders:
        if order["order"] == "submit":
            for request in order["requests"]:
                request.decoder = decoder.for_request(request.params) if decoder and request.decoder else None
                request.grammar = request.grammar and grammars.compile_lark(request.grammar)  # Rank 0 has tried it.
                request.adapter = request.adapter and (received.exchange(request.adapter) or request.adapter)
                assert not request.adapter or request.adapter.changes
                request.send = partial(send, request.id)
                request.arrival_time = time.monotonic()
            executor.submit(order["requests"])
        elif order["order"] == "abort":
            executor.abort(order["id"])
        else:
            orders.answer(executor.drain_stats(0))

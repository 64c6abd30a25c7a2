"""`LLMEngine`: the caller asks for the news of all requests, one step at a time."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from autodeploy.config.lora_request import LoRARequest
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.core.outputs import EngineOutput
from autodeploy.errors import RequestError
from autodeploy.llmapi.result import RequestOutput
from autodeploy.shim.stepwise.base import EngineBase, PromptType, Snapshot

if TYPE_CHECKING:
    from autodeploy import TorchLLM
    from autodeploy.inputs.processor import Prompt


class LLMEngine(EngineBase):
    """The LLM's own thread computes, and may run ahead. `step` hands out what it has made, in order."""

    def __init__(self, llm: "TorchLLM", seed: int | None = None) -> None:
        super().__init__(llm, seed)
        self._unread: dict[str, deque[EngineOutput]] = {}
        self._changed = threading.Condition()

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> None:
        params = self._seeded(sampling_params)
        request, result = self.llm._prepare(cast("Prompt", prompt), params, None, lora_request, streaming=True)
        deliver = request.send
        unread = deque[EngineOutput]()
        changed = self._changed

        def send(update: EngineOutput) -> None:
            deliver(update)
            with changed:
                unread.append(update)
                changed.notify_all()

        request.send = send
        with changed:
            self._check_id(request_id)
            self._open[request_id], self._unread[request_id] = result, unread
        try:
            self.llm._executor.submit([request])
        except BaseException:
            self._abort(request_id)
            raise

    def step(self) -> list[RequestOutput]:
        """Waits until some request has advanced, and gives the next output of each that has. Idle, it gives none.

        A request that has failed raises `RequestError`, and is gone. The others lose nothing.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._unread or any(self._unread.values()))
            due = [request_id for request_id, unread in self._unread.items() if unread]
            for request_id in due:
                if error := self._unread[request_id][0].error:
                    self._forget(request_id)
                    raise RequestError(f"Request {request_id!r}: {error}") from error
            return [self._advance(request_id) for request_id in due]

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has more to give."""
        return bool(self._open)

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """The requests give no further output, and their ids are free again. An id that is not open is passed over."""
        for each in [request_id] if isinstance(request_id, str) else list(request_id):
            self._abort(each)

    def _advance(self, request_id: str) -> RequestOutput:
        self._unread[request_id].popleft()
        output = Snapshot(request_id, next(self._open[request_id]))
        if output.finished:
            self._forget(request_id)
        return output

    def _abort(self, request_id: str) -> None:
        if result := self._forget(request_id):
            result.abort()

    def _forget(self, request_id: str) -> RequestOutput | None:
        with self._changed:
            self._unread.pop(request_id, None)
            self._changed.notify_all()  # Another thread may be in `step`.
            return self._open.pop(request_id, None)

"""`LLMEngine`: the caller asks for the new outputs of all requests, one step at a time."""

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
    """An engine that its caller drives with `add_request` and `step`, as in vLLM.

    The LLM's own thread computes, and may run ahead. `step` hands out what it has made, in order.
    """

    def __init__(self, llm: "TorchLLM", seed: int | None = None) -> None:
        super().__init__(llm, seed)
        self._unread: dict[str, deque[EngineOutput]] = {}  # Of each open request: what `step` has yet to give.
        self._changed = threading.Condition()

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> None:
        """Queues a request.

        Args:
            request_id: The caller's name for it. No open request may have the same.
            prompt: A text, a `TextPrompt` or a `TokensPrompt`.
            sampling_params: How to sample, and when to stop.
            lora_request: The LoRA adapter to use.

        Raises:
            RequestError: If the id is in use, or the request is invalid. It is a `ValueError` too.
        """
        params = self._seeded(sampling_params)
        self._check_id(request_id)
        unread = deque[EngineOutput]()
        changed = self._changed  # The callback must not keep this engine, and so its LLM, alive.

        def on_update(update: EngineOutput) -> None:
            with changed:
                unread.append(update)
                changed.notify_all()

        result = self.llm.generate_async(
            cast("Prompt", prompt), params, lora_request, streaming=True, on_update=on_update
        )
        try:
            with changed:
                self._check_id(request_id)  # Another thread may have taken it meanwhile.
                self._open[request_id] = result
                self._unread[request_id] = unread
                changed.notify_all()  # It may have updates already.
        except BaseException:
            result.abort()
            raise

    def step(self) -> list[RequestOutput]:
        """Waits until some request has advanced, and returns the next output of each that has.

        With no open request it returns an empty list at once.

        Raises:
            RequestError: If a request has failed. That request is then gone, and the others lose nothing.
        """
        self._process.check()
        with self._changed:
            self._changed.wait_for(lambda: not self._unread or any(self._unread.values()))
            advanced_ids = [request_id for request_id, unread in self._unread.items() if unread]
            for request_id in advanced_ids:
                error = self._unread[request_id][0].error
                if error:
                    self._forget(request_id)
                    raise RequestError(f"Request {request_id!r}: {error}") from error
            return [self._advance(request_id) for request_id in advanced_ids]

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has more to give."""
        return bool(self._open)

    def get_num_unfinished_requests(self) -> int:
        """Returns the number of requests whose last output `step` has not given yet."""
        return len(self._open)

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Aborts one request or several. They give no further output, and their ids are free again.

        An id that is not open is ignored.
        """
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
        for each in request_ids:
            self._abort(each)

    def _advance(self, request_id: str) -> RequestOutput:
        self._unread[request_id].popleft()
        output = Snapshot(request_id, next(self._open[request_id]))
        if output.finished:
            self._forget(request_id)
        return output

    def _abort(self, request_id: str) -> None:
        result = self._forget(request_id)
        if result:
            result.abort()

    def _forget(self, request_id: str) -> RequestOutput | None:
        self._process.check()
        with self._changed:
            self._unread.pop(request_id, None)
            self._changed.notify_all()  # Another thread may be in `step`.
            return self._open.pop(request_id, None)

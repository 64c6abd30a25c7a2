"""An adapter that gives `RequestOutput` the interface of TensorRT-LLM's results."""

from collections.abc import Generator
from typing import Any, Self

from autodeploy import RequestOutput
from autodeploy.shim.trtllm import upstream


class Result:
    """A `RequestOutput`, with the further attributes that TensorRT-LLM's server and benchmark read."""

    disaggregated_params = None

    def __init__(self, ours: RequestOutput) -> None:
        self._ours = ours
        for output in ours.outputs:
            vars(output).update(disaggregated_params=None, request_perf_metrics=None, _postprocess_result=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_ours"), name)

    def __repr__(self) -> str:
        return repr(self._ours)

    @property
    def id(self) -> int:
        return self._ours.request_id

    @property
    def _done(self) -> bool:
        return self._ours.finished

    @property
    def decoding_iter(self) -> int:
        return max(output.length for output in self._ours.outputs)

    @property
    def metrics_dict(self) -> dict[Any, Any]:
        """The latencies of the request, keyed by TensorRT-LLM's `MetricNames`."""
        seconds = self._ours.metrics_dict
        if not seconds:
            return {}
        times = {name: seconds[name.value] for name in upstream.load().metric_names if name.value in seconds}
        return times | {"finished_reason": self._ours.outputs[0].finish_reason}

    def result(self, timeout: float | None = None) -> Self:
        self._ours.result(timeout)
        return self

    async def aresult(self) -> Self:
        await self._ours
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Self:
        next(self._ours)
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        await anext(self._ours)
        return self

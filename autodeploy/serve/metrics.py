"""Prometheus series, under TensorRT-LLM's names, labels and buckets, so that its dashboards fit."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from autodeploy.llmapi.result import RequestOutput

MEDIA_TYPE = "text/plain; version=0.0.4"

_LABELS = ("model_name", "engine_type")
_REQUEST_BUCKETS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_LONG_BUCKETS = (0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_FIRST_TOKEN_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, *_LONG_BUCKETS, 160, 640, 2560)
_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, *_LONG_BUCKETS)
_HISTOGRAMS = {  # By their keys in `metrics_dict`.
    "e2e": ("e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_BUCKETS),
    "ttft": ("time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_BUCKETS),
    "tpot": ("time_per_output_token_seconds", "A request's mean time between tokens.", _TOKEN_BUCKETS),
    "request_queue_time": ("request_queue_time_seconds", "From arrival to the first step.", _REQUEST_BUCKETS),
}


class Metrics:
    """The Prometheus series of one server. `count_open` gives the number of sequences that run or wait."""

    def __init__(self, model_name: str, count_open: Callable[[], int]) -> None:
        registry = CollectorRegistry()
        labels = (model_name, "undefined")  # TensorRT-LLM's own value of engine_type.
        self._registry = registry
        self._labels = labels
        self._successes = Counter(
            "trtllm_request_success", "Prompts answered to the end.", (*_LABELS, "finished_reason"), registry=registry
        )
        self._histograms = {
            key: Histogram(f"trtllm_{name}", text, _LABELS, buckets=buckets, registry=registry).labels(*labels)
            for key, (name, text, buckets) in _HISTOGRAMS.items()
        }
        gauge = Gauge("autodeploy_open_requests", "Answers that run or wait.", _LABELS, registry=registry)
        gauge.labels(*labels).set_function(count_open)

    def record(self, result: RequestOutput) -> None:
        """Counts a prompt that has finished, and records its latencies."""
        self._successes.labels(*self._labels, result.outputs[0].finish_reason or "stop").inc()
        for key in result.metrics_dict.keys() & self._histograms.keys():
            self._histograms[key].observe(result.metrics_dict[key])

    def render(self) -> bytes:
        return generate_latest(self._registry)

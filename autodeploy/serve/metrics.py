"""Prometheus series, under TensorRT-LLM's names, labels and buckets, so that its dashboards fit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from autodeploy.core.counters import Counters
from autodeploy.llmapi.result import RequestOutput

MEDIA_TYPE = "text/plain; version=0.0.4"

_LABELS = ("model_name", "engine_type")
_ENGINE_TYPE = "undefined"  # TensorRT-LLM's own value.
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
_TOKEN_COUNTERS = {  # In the order of `_token_counts`.
    "trtllm_prompt_tokens": "Tokens of prompts, cached or not.",
    "trtllm_prompt_cached_tokens": "Tokens of prompts that came from the prefix cache.",
    "trtllm_generation_tokens": "Generated tokens that were passed on to clients.",
}
# By the fields of `Counters`.
_ENGINE_GAUGES = {
    "num_running": ("trtllm_num_requests_running", "Sequences in the batch."),
    "num_waiting": ("trtllm_num_requests_waiting", "Sequences that wait for a place in it."),
    "num_blocks": ("trtllm_kv_cache_max_blocks", "Blocks of the KV cache."),
    "block_size": ("trtllm_kv_cache_tokens_per_block", "Tokens in a block."),
}
_ENGINE_COUNTERS = {
    "num_preemptions": ("autodeploy_preemptions", "Times that a sequence gave up its blocks."),
    "num_draft_tokens": ("trtllm_spec_decode_num_draft_tokens", "Draft tokens that were verified."),
    "num_accepted_draft_tokens": ("trtllm_spec_decode_num_accepted_tokens", "Draft tokens that were accepted."),
}


class Metrics:
    """The Prometheus series of one server. Only the event loop's thread uses them."""

    def __init__(self, model_name: str) -> None:
        registry = CollectorRegistry()
        labels = (model_name, _ENGINE_TYPE)
        self._registry = registry
        self._labels = labels
        self._successes = Counter(
            "trtllm_request_success", "Prompts answered to the end.", (*_LABELS, "finished_reason"), registry=registry
        )
        self._histograms = {
            key: Histogram(f"trtllm_{name}", text, _LABELS, buckets=buckets, registry=registry).labels(*labels)
            for key, (name, text, buckets) in _HISTOGRAMS.items()
        }
        self._tokens = [0] * len(_TOKEN_COUNTERS)  # Of the requests that have ended.
        ProcessCollector(registry=registry)

    def record(self, result: RequestOutput) -> None:
        """Counts a prompt that has finished, and records its latencies."""
        self._successes.labels(*self._labels, result.outputs[0].finish_reason or "stop").inc()
        for key in result.metrics_dict.keys() & self._histograms.keys():
            self._histograms[key].observe(result.metrics_dict[key])

    def count_tokens(self, usage: dict[str, Any]) -> None:
        """Counts the tokens of a request that has ended, given its `Generation.usage`."""
        self._tokens = [total + count for total, count in zip(self._tokens, _token_counts(usage), strict=True)]

    def render(
        self,
        num_open: int,
        open_usages: list[dict[str, Any]],
        counters: Counters | None,
        error_counts: Mapping[int, int],
    ) -> bytes:
        """Returns the page.

        Args:
            num_open: The sequences that the server has admitted.
            open_usages: The token counts so far of the requests that have not ended.
            counters: The engine's, if it has any.
            error_counts: The errors, by status.
        """
        families = [*self._registry.collect(), error_family(self._labels[0], error_counts)]
        families.append(self._gauge("autodeploy_open_requests", "Answers that run or wait.", num_open))
        totals = map(sum, zip(self._tokens, *map(_token_counts, open_usages), strict=True))
        for (name, text), total in zip(_TOKEN_COUNTERS.items(), totals, strict=True):
            families.append(self._counter(name, text, total))
        if counters:
            families += self._engine_families(counters)
        return render(families)

    def _engine_families(self, counters: Counters) -> Iterator[Metric]:
        for key, (name, text) in _ENGINE_GAUGES.items():
            yield self._gauge(name, text, getattr(counters, key))
        used_share = counters.num_used_blocks / max(1, counters.num_blocks)
        yield self._gauge("trtllm_kv_cache_utilization", "The share of the blocks that sequences hold.", used_share)
        for key, (name, text) in _ENGINE_COUNTERS.items():
            yield self._counter(name, text, getattr(counters, key))

    def _gauge(self, name: str, text: str, value: float) -> Metric:
        family = GaugeMetricFamily(name, text, labels=_LABELS)
        family.add_metric(self._labels, value)
        return family

    def _counter(self, name: str, text: str, value: float) -> Metric:
        family = CounterMetricFamily(name, text, labels=_LABELS)
        family.add_metric(self._labels, value)
        return family


def error_family(model_name: str, error_counts: Mapping[int, int]) -> Metric:
    """Returns the counter of errors, with a series for each status."""
    family = CounterMetricFamily("trtllm_request_error", "Requests that have failed.", labels=(*_LABELS, "http_code"))
    for status, count in sorted(error_counts.items()):
        family.add_metric((model_name, _ENGINE_TYPE, str(status)), count)
    return family


def render(families: Iterable[Metric]) -> bytes:
    """Writes series in Prometheus' text format."""
    return generate_latest(_Fixed(families))


@dataclass
class _Fixed(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _token_counts(usage: dict[str, Any]) -> tuple[int, int, int]:
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]

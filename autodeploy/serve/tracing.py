"""Exports an OpenTelemetry span for each request. The SDK is imported only by a server that has an endpoint."""

import os
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from autodeploy.errors import OptionError

_HTTP_PATH = "/v1/traces"
_ATTRIBUTES = {  # By the keys of `RequestRecord.fields`. Those under gen_ai are the names that vLLM's spans have.
    "id": "gen_ai.request.id",
    "client": "client.address",
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "seconds": "gen_ai.latency.e2e",
    "model": "gen_ai.response.model",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.completion_tokens",
    "queue_seconds": "gen_ai.latency.time_in_queue",
    "first_token_seconds": "gen_ai.latency.time_to_first_token",
}


def check_endpoint(endpoint: str) -> None:
    """Raises `OptionError` unless spans can be sent to such an endpoint."""
    try:
        host = urlsplit(endpoint).netloc
    except ValueError:
        host = ""
    if not (host and endpoint.startswith(("http://", "https://", "grpc://"))):
        raise OptionError(
            f"--otlp_traces_endpoint needs a URL, such as http://localhost:4318{_HTTP_PATH} or grpc://localhost:4317."
        )
    try:
        _exporter_class(endpoint)
    except ImportError:
        raise OptionError('--otlp_traces_endpoint needs OpenTelemetry: pip install "autodeploy[tracing]".') from None


def _exporter_class(endpoint: str) -> Any:
    """Returns OTLP's exporter for HTTP if the endpoint has that protocol's path, and else the one for gRPC."""
    if endpoint.endswith(_HTTP_PATH) or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter


class Tracing:
    """Sends spans to one endpoint, in batches and from a thread. It leaves the process's global tracer alone."""

    def __init__(self, endpoint: str) -> None:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        exporter = _exporter_class(endpoint)(endpoint=endpoint.replace("grpc://", "http://", 1))
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "autodeploy")})
        self._provider = TracerProvider(resource=resource)  # At exit, it sends what is left.
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("autodeploy")
        self._propagator = TraceContextTextMapPropagator()

    def export(self, fields: Mapping[str, Any], headers: Mapping[str, str]) -> None:
        """Makes the span of a request that has just ended, under the trace that its `traceparent` names."""
        from opentelemetry.trace import SpanKind, StatusCode

        end_time = time.time_ns()
        span = self._tracer.start_span(
            "llm_request" if "model" in fields else "request",
            context=self._propagator.extract(headers),
            kind=SpanKind.SERVER,
            attributes={name: fields[key] for key, name in _ATTRIBUTES.items() if key in fields},
            start_time=end_time - int(fields["seconds"] * 1e9),
        )
        if fields["status"] >= 500:
            span.set_status(StatusCode.ERROR)
        span.end(end_time)

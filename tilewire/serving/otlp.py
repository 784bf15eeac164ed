"""The part of tracing that needs OpenTelemetry's packages, which are an extra."""

import time
from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_EXPORT_SECONDS = 3


class Exporter:
    """Sampling, headers and batching follow OpenTelemetry's own OTEL_ variables."""

    def __init__(self, tier: str, endpoint: str) -> None:
        self._provider = TracerProvider(
            resource=Resource.create({"service.name": f"tilewire-{tier}"})
        )
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tilewire")
        self._propagator = TraceContextTextMapPropagator()

    def start(
        self, name: str, parent: Mapping[str, str], request_id: str, seconds_ago: float = 0
    ) -> tuple[Span, dict[str, str]]:
        """Also returns the headers that name the new span as a parent."""
        span = self._tracer.start_span(
            name,
            self._propagator.extract(parent),
            attributes={"tilewire.request_id": request_id},
            start_time=time.time_ns() - int(seconds_ago * 1e9),
        )
        headers: dict[str, str] = {}
        self._propagator.inject(headers, set_span_in_context(span))
        return span, headers

    def fail(self, span: Span, kind: str) -> None:
        span.set_status(StatusCode.ERROR, kind)

    def flush(self) -> None:
        self._provider.force_flush(_EXPORT_SECONDS * 1000)

"""OpenTelemetry spans, made after the fact from a request's timeline."""

import os
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from opserve.service.reporting import Timeline


class Spans:
    def __init__(self) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "opserve")})
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("opserve")

    def record(self, fields: Mapping[str, Any], timeline: Timeline, headers: Mapping[str, str]) -> None:
        epoch = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        attributes = {f"opserve.{name}": value for name, value in fields.items()}
        span = self._tracer.start_span(
            "infer",
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            attributes,
            start_time=nanoseconds(timeline.began),
        )
        if fields["status"] >= 500:
            span.set_status(trace.StatusCode.ERROR)
        if span.is_recording() and fields["status"] == 200:
            parent = trace.set_span_in_context(span)
            for stage, (start, seconds) in timeline.stages().items():
                self._tracer.start_span(stage, parent, start_time=nanoseconds(start)).end(
                    nanoseconds(start + seconds)
                )
        span.end(nanoseconds(timeline.ended))

    def close(self) -> None:
        self._provider.shutdown()

"""What is said about single requests: log lines and OpenTelemetry spans. Neither holds tensor data."""

import logging
import os
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from opserve.runtime.core.errors import InvalidError

log = logging.getLogger(__name__)

_FAILURES_PER_SECOND = 10


class Timeline(NamedTuple):
    """Moments are on the monotonic clock."""

    began: float
    decoded: float
    queue_seconds: float
    run_seconds: float
    answered: float
    ended: float

    def stages(self) -> dict[str, tuple[float, float]]:
        """The start and the length of each stage."""
        return {
            "decode": (self.began, self.decoded - self.began),
            "queue": (self.decoded, self.queue_seconds),
            "run": (self.decoded + self.queue_seconds, self.run_seconds),
            "encode": (self.answered, self.ended - self.answered),
        }


class Reporter:
    """Failures are always logged, at a bounded rate. Spans go to the standard OTLP endpoint, if set."""

    def __init__(self, access_log: bool) -> None:
        self._access_log = access_log
        self._spans = None
        if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get(
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
        ):
            try:
                from opserve.service.spans import Spans
            except ImportError:
                raise InvalidError(
                    "an OpenTelemetry endpoint is set, but opserve's 'otel' extra is not installed"
                ) from None
            self._spans = Spans()
        self.wants_successes = access_log or self._spans is not None
        self._second = self._failures = 0

    def report(
        self,
        request_id: str | None,
        model: str,
        version: int | None,
        status: int,
        timeline: Timeline,
        headers: Mapping[str, str],
    ) -> None:
        # An error's text can quote the data that caused it, so only its status is kept.
        request_id = (headers.get("x-request-id") or request_id or secrets.token_hex(8))[:128]
        fields = {
            "request_id": request_id,
            "model": model[:256],
            "version": "" if version is None else str(version),
            "status": status,
        }
        if self._spans:
            self._spans.record(fields, timeline, headers)
        if status != 200:
            now = int(timeline.ended)
            self._second, self._failures = now, self._failures + 1 if now == self._second else 1
        if self._access_log or (status != 200 and self._failures <= _FAILURES_PER_SECOND):
            milliseconds = {
                f"{stage}_ms": round(1000 * seconds, 3) for stage, (_, seconds) in timeline.stages().items()
            }
            log.log(logging.INFO if status < 500 else logging.WARNING, "request", extra=fields | milliseconds)

    def close(self) -> None:
        if self._spans:
            self._spans.close()

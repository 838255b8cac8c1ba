"""The text at /metrics. Series exist only for devices and served models: no client can make one up."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from opserve.runtime.core.readings import DeviceReading
from opserve.runtime.runtime import Supervisor
from opserve.service.metrics.models import model_series
from opserve.service.metrics.totals import Totals

_DEVICE_HELP = {
    "queue_depth": "Requests that wait for the device.",
    "queue_fill_ratio": "At 1 the queue refuses work.",
    "device_busy_seconds_total": "Time spent in runs.",
    "worker_restarts_total": "Workers that died or hung.",
    "device_up": "Whether the worker runs.",
    "device_memory_bytes": "A GPU's used memory, or a CPU worker's resident memory.",
    "device_memory_limit_bytes": "The memory that the device has.",
    "device_utilization_ratio": "A GPU's own figure for its load.",
    "device_resident_models": "Versions that are open on the device.",
}


class Scrape(Collector):
    """Renders the metrics once. Call `Totals.collect` first."""

    def __init__(self, supervisor: Supervisor, totals: Totals) -> None:
        self._supervisor, self._totals = supervisor, totals

    def render(self) -> bytes:
        return b"".join([generate_latest(self), *model_series(self._supervisor, self._totals)])

    def collect(self) -> Iterator[Metric]:
        readings = {each.name: self._values(each) for each in self._supervisor.read_devices()}
        for name, text in _DEVICE_HELP.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"opserve_{name}", text, labels=["device"])
            for device, values in readings.items():
                if (value := values[name]) is not None:
                    family.add_metric([device], value)
            yield family
        yield GaugeMetricFamily(
            "opserve_store_up", "Whether the store answered the last poll.", self._supervisor.is_store_up
        )

    def _values(self, device: DeviceReading) -> dict[str, float | None]:
        name, status, handovers = device.name, device.status, self._totals.handovers
        return {
            "queue_depth": self._totals.queue_depth(name),
            "queue_fill_ratio": max(each.queues.fill_by_device[name] for each in handovers),
            "device_busy_seconds_total": self._totals.busy_seconds[name],
            "worker_restarts_total": device.restarts,
            "device_up": device.is_up,
            "device_memory_bytes": status.memory_bytes,
            "device_memory_limit_bytes": status.memory_total_bytes,
            "device_utilization_ratio": status.utilization,
            "device_resident_models": len(status.resident),
        }

"""Profiles a model on demand, apart from its live traffic. Sandbox only."""

import time
from pathlib import Path

from runtime.batching import merging
from runtime.devices.device import Device
from runtime.devices.session import Session
from runtime.models.model import Model
from runtime.models.trials import as_one_run
from runtime.profiling.trace import RunTrace, parse_trace, shapes_of
from runtime.tensors import Tensor

_PROFILE_WARM_UPS = 3


def measure(model: Model, device: Device, inputs: list[Tensor], runs: int, seconds: float) -> list[RunTrace]:
    """Profiles up to `runs` warm runs, or as many as fit in `seconds`."""
    session = Session(Path(model.path), device, profile=True)
    feeds = as_one_run(model.rows, inputs)
    rows: list[int | None] = []
    shapes = shapes_of(feeds)
    count = merging.count_rows(model.rows, shapes) or 1
    deadline = time.monotonic() + seconds
    for run in range(-_PROFILE_WARM_UPS, runs):
        if time.monotonic() < deadline or run == 0:
            session.run(feeds)
            rows.append(count if run >= 0 else None)
    return parse_trace(session.end_profiling(), rows, [shapes] * runs)

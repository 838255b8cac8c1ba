"""Profiles a model on demand, in a session apart from its live traffic."""

import time

from opserve.runtime.batching import merging
from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.traces import RunTrace, shapes_of
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.trials import as_one_run

_PROFILE_WARM_UPS = 3


def measure(
    model: Model, device: Device, inputs: list[Tensor], runs: int, seconds: float, build: Build
) -> list[RunTrace]:
    """Profiles up to `runs` warm runs, or as many as fit in `seconds`."""
    session = Session.of(build, device, profile=True)
    feeds = as_one_run(model.rows, inputs)
    rows: list[int | None] = []
    shapes = shapes_of(feeds)
    count = merging.count_rows(model.rows, shapes) or 1
    deadline = time.monotonic() + seconds
    for run in range(-_PROFILE_WARM_UPS, runs):
        if time.monotonic() < deadline or run == 0:
            session.run(feeds)
            rows.append(count if run >= 0 else None)
    return session.traces(rows, [shapes] * runs)

"""Profiles a model on demand, in a session apart from its live traffic."""

import time
from collections.abc import Iterator

from opserve.runtime.batching import merging
from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.traces import RunTrace, shapes_of
from opserve.runtime.engines.opening import new_engine
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.trials import as_one_run

_PROFILE_WARM_UPS = 3


def measure(
    model: Model, device: Device, inputs: list[Tensor], runs: int, seconds: float, build: Build
) -> list[RunTrace]:
    """Profiles up to `runs` warm runs, or as many as fit in `seconds`."""
    feeds = as_one_run(model.rows, inputs)
    shapes = shapes_of(feeds)
    count = merging.count_rows(model.rows, shapes) or 1
    if build.engine == "openvino":
        engine = new_engine(Hosting(model, build), device, True)
        for rows in _rows_of_runs(count, runs, seconds):
            engine.run(feeds, rows=rows)
        return engine.harvest()
    # A bare session shows every node, where CUDA's engine would replay a captured graph.
    session = Session.of(build, device, profile=True)
    made: list[int | None] = []
    for rows in _rows_of_runs(count, runs, seconds):
        session.run(feeds)
        made.append(rows)
    return session.traces(made, [shapes] * runs)


def _rows_of_runs(count: int, runs: int, seconds: float) -> Iterator[int | None]:
    """Yields before each run that there is time for: None for a warm-up, and `count` for the others."""
    deadline = time.monotonic() + seconds
    for run in range(-_PROFILE_WARM_UPS, runs):
        if time.monotonic() < deadline or run == 0:
            yield count if run >= 0 else None

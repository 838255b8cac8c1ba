"""Runs a model on generated inputs or an example, to find a warm-up and to test the proof. Sandbox only."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.batching import merging
from runtime.batching.confirmation import TRIAL_ROWS, Sampler, confirm
from runtime.batching.rows import RowPlan
from runtime.devices.device import Device
from runtime.devices.session import Session, run_options
from runtime.errors import InvalidError
from runtime.models import examples
from runtime.models.facts import Trial
from runtime.models.model import Model
from runtime.tensors import Array, StoredTensor, Tensor, TensorSpec

# Made-up inputs can send a loop on for ever, so they get little time.
_GUESS_SECONDS = 2


def try_example(model: Model, device: Device, example: list[Tensor], seconds: float) -> Trial:
    """`example` is in the model's own shapes."""
    session = Session(Path(model.path), device, bfloat16_outputs=model.bfloat16_outputs)
    return _try(session, model.rows, example, seconds)


def try_guesses(session: Session, inputs: tuple[TensorSpec, ...], plan: RowPlan) -> Trial:
    began = time.monotonic()
    for guess in examples.guesses(inputs, plan, TRIAL_ROWS if plan.independent else 1):
        try:
            return _try(session, plan, guess, _GUESS_SECONDS, keep_rows=1)
        except InvalidError:
            if time.monotonic() - began > _GUESS_SECONDS:
                break
    return Trial()


def _try(
    session: Session, plan: RowPlan, request: list[Tensor], seconds: float, keep_rows: int | None = None
) -> Trial:
    def run(feeds: dict[str, Array]) -> dict[str, Array]:
        with _time_limit(seconds) as options:
            return session.run(feeds, None, options)

    feeds = as_one_run(plan, request, keep_rows)
    run(feeds)
    rows = Sampler(plan).offer(request) if plan.independent else None
    warm_up = [StoredTensor.copy(Tensor.of(name, array)) for name, array in feeds.items()]
    return Trial(warm_up, confirm(run, plan, rows) if rows else None)


def as_one_run(plan: RowPlan, request: list[Tensor], keep_rows: int | None = None) -> dict[str, Array]:
    """The request as one run that the model can take: cut or filled to a fixed batch."""
    arrays = {each.name: each.array() for each in request}
    rows = merging.count_rows(plan, {each.name: each.shape for each in request})
    if not (rows and plan.independent):
        return arrays
    kept = merging.take_rows(plan, arrays, 0, min(rows, keep_rows or plan.fixed_rows or rows))
    return merging.merge(plan, [kept], None, plan.fixed_rows or 0)


@contextmanager
def _time_limit(seconds: float) -> Iterator[object]:
    """Stops a run between nodes, and if a single node overstays, ends the sandbox."""
    options = run_options()
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    timer.start()
    signal.setitimer(signal.ITIMER_REAL, 3 * seconds)
    try:
        yield options
    finally:
        timer.cancel()
        signal.setitimer(signal.ITIMER_REAL, 0)

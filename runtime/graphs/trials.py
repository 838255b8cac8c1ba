"""Runs a model on generated inputs or an example, to find a warm-up and to test the proof."""

import signal
import threading
import time

import numpy as np

from opserve.runtime.batching import merging
from opserve.runtime.batching.sampler import Sampler
from opserve.runtime.batching.trial import TRIAL_ROWS, confirm
from opserve.runtime.core import examples
from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import DeadlineError, InvalidError, UnavailableError, overdue
from opserve.runtime.core.facts import Trial
from opserve.runtime.core.model import Model
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import FLOATS, Array, StoredTensor, Tensor, TensorSpec
from opserve.runtime.engines.session import Session, StopSignal

# Made-up inputs can send a loop on for ever, so they get little time.
_GUESS_SECONDS = 2
_INTERRUPTIONS = (DeadlineError, UnavailableError)


def try_example(model: Model, build: Build, device: Device, example: list[Tensor], seconds: float) -> Trial:
    """Tries a user's example, given in the model's own shapes. Raises if the model refuses it."""
    session = Session.of(build, device)
    feeds = as_one_run(model.rows, example)
    _run(session, feeds, seconds)
    return Trial(_stored(feeds), _judge(session, model.rows, example, seconds))


def try_guesses(session: Session, inputs: tuple[TensorSpec, ...], plan: RowPlan) -> Trial:
    """Tries generated inputs until the model accepts some. The result is empty if it refuses them all."""
    began = time.monotonic()
    for guess in examples.guesses(inputs, plan, TRIAL_ROWS if plan.independent else 1):
        try:
            feeds = as_one_run(plan, guess, keep_rows=1)
            outputs = _run(session, feeds, _GUESS_SECONDS).values()
        except (InvalidError, *_INTERRUPTIONS):
            if time.monotonic() - began > _GUESS_SECONDS:
                break
            continue
        # NaN shows nothing, and mostly comes from the root or logarithm of a negative guess.
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs):
            guess = [Tensor.of(e.name, np.abs(e.array())) if e.datatype in FLOATS else e for e in guess]
        return Trial(_stored(feeds), _judge(session, plan, guess, _GUESS_SECONDS))
    return Trial()


def _judge(session: Session, plan: RowPlan, request: list[Tensor], seconds: float) -> RowPlan | None:
    """The verdict of a trial on the request's rows. Without one, workers try again on real requests."""
    rows = Sampler(plan).offer(request) if plan.independent else None
    try:
        return confirm(lambda feeds: _run(session, feeds, seconds), plan, rows) if rows else None
    except _INTERRUPTIONS:
        return None


def _stored(feeds: dict[str, Array]) -> list[StoredTensor]:
    return [StoredTensor.copy(Tensor.of(name, array)) for name, array in feeds.items()]


def as_one_run(plan: RowPlan, request: list[Tensor], keep_rows: int | None = None) -> dict[str, Array]:
    """The request as one run that the model can take: cut or filled to a fixed batch."""
    arrays = {each.name: each.array() for each in request}
    rows = merging.count_rows(plan, {each.name: each.shape for each in request})
    if not (rows and plan.independent):
        return arrays
    kept = merging.take_rows(plan, arrays, 0, min(rows, keep_rows or plan.fixed_rows or rows))
    return merging.merge(plan, [kept], None, plan.fixed_rows or 0)


def _run(session: Session, feeds: dict[str, Array], seconds: float) -> dict[str, Array]:
    """Runs with a time limit. A run can only stop between nodes, so one endless node ends the sandbox."""
    stop = StopSignal()
    timer = threading.Timer(seconds, stop.set)
    timer.start()
    signal.setitimer(signal.ITIMER_REAL, 3 * seconds)
    try:
        return session.run(feeds, None, stop)
    except InvalidError:
        if stop.is_set:
            raise overdue(seconds) from None
        raise
    finally:
        timer.cancel()
        signal.setitimer(signal.ITIMER_REAL, 0)

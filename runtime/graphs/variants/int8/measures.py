"""How far a quantized model's answers are from the original's, and how much sooner they come."""

import math
import time
from collections.abc import Sequence

import numpy as np

from opserve.runtime.core.tensors import DATATYPES, FLOATS, Array
from opserve.runtime.engines.session import Session

Arrays = dict[str, Array]

_TIMED_SAMPLES = 4
_TIMING_SECONDS = 1.5
_MIN_ROUNDS, _MAX_ROUNDS = 5, 500


def output_errors(expected: Sequence[Arrays], actual: Sequence[Arrays]) -> dict[str, float]:
    """Each output's error over all samples together, as `QuantizeReport` defines it."""
    errors = {}
    for name in dict.fromkeys(name for outputs in expected for name in outputs):
        pairs = [(old[name], new.get(name)) for old, new in zip(expected, actual, strict=True) if name in old]
        change, size = map(sum, zip(*(_change_and_size(*pair) for pair in pairs), strict=True))
        ratio = change / size if size else math.inf if change else 0.0
        errors[name] = math.sqrt(ratio) if _is_float(pairs[0][0]) else ratio
    return errors


def _is_float(array: Array) -> bool:
    return DATATYPES.get(array.dtype) in FLOATS


def _change_and_size(old: Array, new: Array | None) -> tuple[float, float]:
    """How much an output changed, and its original size. A result of another shape is wholly wrong."""
    if not _is_float(old):
        size = old.size or 1
        return size if new is None or new.shape != old.shape else int((old != new).sum()), size
    finite = np.isfinite(old)
    values = old[finite].astype(np.float64)
    energy = float(values @ values)
    if new is None or new.shape != old.shape:
        return energy or 1.0, energy
    change = new[finite].astype(np.float64) - values
    same_elsewhere = np.array_equal(old[~finite].astype(float), new[~finite].astype(float), equal_nan=True)
    return float(change @ change) if same_elsewhere and np.isfinite(change).all() else math.inf, energy


def best_seconds(sessions: Sequence[Session], samples: Sequence[Arrays]) -> list[float]:
    """Each session's best time for a run, since other work on the machine can only add time."""
    samples = samples[:_TIMED_SAMPLES]
    best = np.full((len(sessions), len(samples)), np.inf)
    deadline = time.perf_counter() + _TIMING_SECONDS
    for turn in range(_MAX_ROUNDS):
        for column, feeds in enumerate(samples):
            for row, session in enumerate(sessions):
                began = time.perf_counter()
                session.run(feeds)
                best[row, column] = min(best[row, column], time.perf_counter() - began)
        if turn + 1 >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
    return [float(seconds) for seconds in best.mean(axis=1)]

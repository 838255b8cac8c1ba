"""Times two builds in turns, so that other work on the host slows both alike."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from opserve.runtime.core.device import Device

# A smaller gain is not worth a swap, and may come from nothing but where the weights lie in memory.
MIN_GAIN = 1.03
# A smaller saving is lost in the rest of a request's cost.
_MIN_SAVED_SECONDS = 20e-6

_MIN_ROUNDS, _MAX_ROUNDS = 7, 200
_SECONDS = 4.0
# A turn repeats its work for about this long, which is well above the clock's steps.
_TURN_SECONDS = 0.004
# How many standard deviations of chance the bounds allow for.
_DEVIATIONS = 2.6


class Timing(NamedTuple):
    """The median of the rounds' speed-ups, the bounds of that median, and the median time of each build."""

    speedup: float
    lowest: float
    highest: float
    seconds_before: float
    seconds_after: float

    @property
    def is_gain(self) -> bool:
        saves = self.seconds_before - self.seconds_after >= _MIN_SAVED_SECONDS
        return saves and self.speedup >= MIN_GAIN and self.lowest > math.sqrt(MIN_GAIN)


def time_in_turns(before: Callable[[], object], after: Callable[[], object], device: Device) -> Timing:
    """Stops as soon as the result is clear. Work on one thread is timed by its processor time."""
    clock = time.perf_counter if device.is_accelerator or device.threads > 1 else time.process_time

    def turn(work: Callable[[], object], repeats: int) -> float:
        began = clock()
        for _ in range(repeats):
            work()
        return max(clock() - began, 1e-9) / repeats

    # The first runs allocate memory and compile kernels.
    turn(before, 1), turn(after, 1)
    repeats = math.ceil(_TURN_SECONDS / max(turn(before, 1), turn(after, 1), 1e-6))
    rounds: list[tuple[float, float]] = []
    deadline = clock() + _SECONDS
    while True:
        # The order alternates, because the build that runs second finds the other's data in the caches.
        if len(rounds) % 2:
            rounds.append((turn(after, repeats), turn(before, repeats))[::-1])
        else:
            rounds.append((turn(before, repeats), turn(after, repeats)))
        if len(rounds) >= _MIN_ROUNDS:
            timing = _summary(rounds)
            is_precise = timing.highest < 1.1 * timing.lowest
            is_clear = timing.highest < MIN_GAIN or (timing.lowest > MIN_GAIN and is_precise)
            if is_clear or len(rounds) >= _MAX_ROUNDS or clock() > deadline:
                return timing


def _summary(rounds: list[tuple[float, float]]) -> Timing:
    """The bounds are those of the sign test, which assumes nothing about how the noise is spread."""
    ratios = sorted(before / after for before, after in rounds)
    outside = max(0, int((len(ratios) - _DEVIATIONS * math.sqrt(len(ratios))) / 2))
    seconds_before, seconds_after = map(statistics.median, zip(*rounds, strict=True))
    return Timing(
        statistics.median(ratios), ratios[outside], ratios[-1 - outside], seconds_before, seconds_after
    )

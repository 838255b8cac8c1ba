"""These tests drive a made-up clock, so the machine's load plays no part."""

import numpy as np
import pytest

from opserve.runtime.core.device import Device
from opserve.runtime.graphs.tuning import timing


def timed(monkeypatch, seed, before, after, noise):
    random, now = np.random.default_rng(seed), [0.0]

    def work(seconds):
        interruption = 5 * (random.random() < 0.1)
        now[0] += seconds * (random.lognormal(0, noise) + interruption)

    monkeypatch.setattr(timing, "time", type("Clock", (), {"process_time": lambda: now[0]}))
    return timing.time_in_turns(lambda: work(before), lambda: work(after), Device())


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_noise_is_seldom_called_a_gain(monkeypatch, noise):
    assert sum(timed(monkeypatch, seed, 0.01, 0.01, noise).is_gain for seed in range(100)) <= 1


def test_a_small_gain_is_found_despite_interruptions(monkeypatch):
    timings = [timed(monkeypatch, seed, 0.0108, 0.01, 0.03) for seed in range(20)]
    assert all(each.is_gain and each.speedup == pytest.approx(1.08, abs=0.05) for each in timings)


def test_a_few_microseconds_are_no_gain(monkeypatch):
    assert not timed(monkeypatch, 0, 20e-6, 10e-6, 0.01).is_gain

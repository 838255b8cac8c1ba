import numpy as np

from opserve.runtime.ipc.pace import Pace


def polled(gaps):
    pace = Pace()
    return [pace.note(now) for now in np.cumsum([1, *gaps])]


def test_polling_begins_after_a_streak_and_ends_with_the_first_pause():
    answers = polled([1e-4] * 20 + [0.01, 1e-4])
    assert answers == [False] * 8 + [True] * 13 + [False] * 2


def test_callers_that_arrive_at_random_hardly_ever_cause_polling():
    thousand_a_second = np.random.default_rng(0).exponential(1e-3, 10_000)
    # Each request is answered 0.1 ms after it came.
    assert np.mean(polled(gap for wait in thousand_a_second for gap in (wait, 1e-4))) < 0.03

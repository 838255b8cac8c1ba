import random

import pytest

from opserve.runtime.serving.backlog import Backlog


def flood(backlog, owner, rows=1, size_bytes=1):
    admitted = 0
    while backlog.has_room(owner, rows, size_bytes):
        backlog.add(owner, rows, size_bytes)
        admitted += 1
    return admitted


@pytest.mark.parametrize("first", [(1, 1), (10**6, 1), (1, 10**9)], ids=["many", "most rows", "most bytes"])
def test_one_owner_takes_nothing_from_another(first):
    backlog = Backlog(100, 1000)
    assert flood(backlog, "a", *first)
    assert flood(backlog, "b") >= 99


def test_an_owner_with_little_gets_past_several_floods():
    backlog = Backlog(1000, 10**6)
    for owner in range(5):
        flood(backlog, owner, 10, 10**4)
    assert flood(backlog, "modest") >= 10


def test_the_total_is_bounded_however_many_owners_push():
    backlog, rng = Backlog(10**9, 10**6), random.Random(0)
    for _ in range(20_000):
        owner, size_bytes = rng.randrange(300), rng.choice([1, 100, 10**4])
        if backlog.has_room(owner, 1, size_bytes):
            backlog.add(owner, 1, size_bytes)
    assert 10**6 <= backlog.size_bytes < 3 * 10**6


def test_what_is_given_back_is_free_again():
    backlog = Backlog(10, 1000)
    backlog.add("a", -flood(backlog, "a"), -10)
    assert backlog.fill == 0 and flood(backlog, "a") == 10

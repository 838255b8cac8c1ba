"""The scheduler under seeded random traffic, on a fake clock."""

import itertools
import math
import random
from collections import Counter, defaultdict

import pytest

from opserve.runtime.batching.lanes import SLICE_SECONDS, ModelQueue, Policy, Work
from opserve.runtime.batching.scheduler import PATIENCE_SECONDS, Scheduler


def queue(**policy):
    return ModelQueue(Policy(**{"merge": True, "split": True, **policy}))


def drain(scheduler, seconds_of, now=0.0):
    while batch := scheduler.next_batch(now):
        scheduler.charge(batch, seconds_of(batch))
        now += seconds_of(batch)
        yield batch, now


def random_policy(chance, fixed_rows):
    return Policy(
        merge=chance.random() < 0.8,
        split=bool(fixed_rows) or chance.random() < 0.7,
        max_rows=chance.choice([None, 1, 7, 32]),
        fixed_rows=fixed_rows,
        delay_seconds=chance.choice([0, 0, 0.02]),
    )


@pytest.mark.parametrize("seed", range(60))
def test_every_row_runs_exactly_once_within_the_limits(seed):
    chance, scheduler, now = random.Random(seed), Scheduler(), 0.0
    queues = [ModelQueue(random_policy(chance, fixed)) for fixed in (None, None, 16)]
    sent, lanes, ran = {}, {}, defaultdict(list)
    poisoned, failed, cancelled = set(), set(), set()
    for job in range(2000):
        if job < 300:
            model, kind = chance.choice(queues), chance.randrange(4)
            padded = kind == 1 and not model.policy.fixed_rows
            lanes[job] = model.lane(kind, chance.choice([1, math.inf]), divisible=kind > 0, padded=padded)
            work = Work(
                job,
                chance.choice([1, 1, 1, 5, 40, 100]) if kind else 1,
                now,
                chance.randint(1, 60) if padded else 1,
            )
            if padded and chance.random() < 0.5:
                work.row_lengths = sorted(chance.choices(range(1, 61), k=work.rows), reverse=True)
                work.length = work.row_lengths[0]
            sent[job] = work, work.rows
            scheduler.add(lanes[job], work)
            if chance.random() < 0.03:
                poisoned.add(job)
            if chance.random() < 0.05:
                cancelled.add(victim := chance.randint(0, job))
                sent[victim][0].dropped = True
            if chance.random() < 0.05:
                model.policy = random_policy(chance, model.policy.fixed_rows)
            if chance.random() < 0.6:
                continue
        for _ in range(1 if job < 300 else 20):
            if (batch := scheduler.next_batch(now)) is None:
                now = max(now, scheduler.wake_at() or 0)
                continue
            policy, jobs = batch.lane.model.policy, [work.job for work in batch.pieces]
            assert all(lanes[each] is batch.lane for each in jobs)
            assert not any(work.dropped for work in batch.pieces)
            assert batch.rows == sum(work.rows for work in batch.pieces)
            assert batch.length == max(work.length for work in batch.pieces)
            for work in batch.pieces:
                assert max(work.row_lengths[work.start : work.start + work.rows], default=0) <= work.length
            assert len(jobs) == 1 or (policy.merge and batch.lane.divisible)
            if policy.split or len(jobs) > 1:
                assert batch.rows <= min(policy.max_rows or math.inf, policy.fixed_rows or math.inf)
            scheduler.charge(batch, 0.001 * batch.rows)
            now += 0.001 * batch.rows
            if poisoned.isdisjoint(jobs):
                for work in batch.pieces:
                    ran[work.job] += range(work.start, work.start + work.rows)
            elif len(jobs) > 1:
                scheduler.retry(batch, (len(jobs) + 1) // 2)
            else:
                failed.add(jobs[0])
                sent[jobs[0]][0].dropped = True
    assert not scheduler
    assert poisoned - cancelled <= failed <= poisoned
    for job, (_, rows) in sent.items():
        assert len(set(ran[job])) == len(ran[job])
        assert job in poisoned | cancelled or sorted(ran[job]) == list(range(rows))


@pytest.mark.parametrize("seed", range(10))
def test_flooded_models_and_lanes_get_equal_time(seed):
    chance, scheduler = random.Random(seed), Scheduler()
    lanes = [model.lane(key, math.inf, True) for model in (queue(), queue()) for key in range(2)]
    row_seconds = {lane: chance.choice([0.002, 0.01, 0.3]) for lane in lanes}
    for lane in lanes:
        for job in range(6000):
            scheduler.add(lane, Work(job, 1, 0.0))
    used = Counter()
    for batch, now in drain(scheduler, lambda batch: batch.rows * row_seconds[batch.lane]):
        used[batch.lane] += batch.rows * row_seconds[batch.lane]
        if now > 40:
            break
    assert all(7 < used[lane] < 13 for lane in lanes)


def test_a_newcomer_goes_next_however_long_the_flood_has_lasted():
    scheduler, flooded = Scheduler(), queue(max_rows=1)
    for job in range(1000):
        scheduler.add(flooded.lane(job % 50, math.inf, True), Work(job, 1, 0.0))
    batches = drain(scheduler, lambda _: 0.1)
    for _ in range(500):
        _, now = next(batches)
    scheduler.add(queue().lane(0, math.inf, True), Work("new", 1, now))
    assert next(batches)[0].pieces[0].job == "new"


def test_urgent_work_goes_first_but_starves_nobody():
    scheduler, model = Scheduler(), queue(max_rows=1)
    scheduler.add(model.lane("default", math.inf, True), Work("patient", 1, 0.0))
    for job in range(100):
        scheduler.add(model.lane("urgent", 1, True), Work(job, 1, 0.0))
    served = next(now for batch, now in drain(scheduler, lambda _: 0.1) if batch.pieces[0].job == "patient")
    assert PATIENCE_SECONDS < served < PATIENCE_SECONDS + 0.5


def usual_rows(seconds_of, requests, rows=1):
    """The batch size that a lane settles on."""
    scheduler, lane = Scheduler(), queue(first_rows=1).lane(0, math.inf, True)
    for job in range(requests):
        scheduler.add(lane, Work(job, rows, 0.0))
    sizes = [batch.rows for batch, _ in drain(scheduler, lambda batch: seconds_of(batch.rows))]
    return Counter(sizes[len(sizes) // 2 :]).most_common(1)[0][0]


@pytest.mark.parametrize(("fixed_seconds", "row_seconds"), [(0.02, 0.001), (0.2, 0.0001)])
def test_a_batch_grows_to_its_time_slice_while_rows_get_cheaper(fixed_seconds, row_seconds):
    rows = usual_rows(lambda rows: fixed_seconds + rows * row_seconds, 1, 100_000)
    slice_seconds = max(SLICE_SECONDS, 2.2 * fixed_seconds)
    assert fixed_seconds + rows * row_seconds == pytest.approx(slice_seconds, rel=0.3)


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_stops_growing_where_rows_get_dearer_despite_noise(seed):
    chance = random.Random(seed)

    def seconds_of(rows):
        return rows * (2e-6 if rows <= 512 else 3e-6) * chance.choice([1, 1, 1.02, 1.5, 4])

    assert usual_rows(seconds_of, 16_000, 256) in (256, 512)


def test_a_size_that_was_measured_in_a_slow_moment_gets_another_chance():
    runs = itertools.count()
    assert (
        usual_rows(lambda rows: (0.01 + rows * 0.001) * (9 if next(runs) < 40 and rows > 4 else 1), 50_000)
        > 30
    )


@pytest.mark.parametrize(
    ("fixed_seconds", "unit_seconds", "most_runs", "most_padding"),
    [(0.0, 1e-4, 32, 0.12), (0.002, 2e-7, 2, 1.2)],
)
def test_trimmed_rows_are_grouped_by_what_a_run_costs(fixed_seconds, unit_seconds, most_runs, most_padding):
    chance, scheduler = random.Random(0), Scheduler()
    lane, runs, real, computed = queue().lane(0, math.inf, True, padded=True), 0, 0, 0
    for job in range(100):
        lengths = sorted(chance.choices(range(10, 130), k=32), reverse=True)
        scheduler.add(lane, Work(job, 32, 0.0, lengths[0], row_lengths=lengths))
        real += sum(lengths)
        for batch, _ in drain(
            scheduler, lambda batch: fixed_seconds + batch.rows * batch.length * unit_seconds
        ):
            runs, computed = runs + 1, computed + batch.rows * batch.length
    assert runs / 100 <= most_runs and computed / real - 1 <= most_padding


def test_rows_of_one_length_are_gathered_from_several_callers():
    scheduler, lane = Scheduler(), queue().lane(0, math.inf, True, padded=True)
    for job in "ab":
        scheduler.add(lane, Work(job, 3, 0.0, 100, row_lengths=[100, 10, 10]))
    batches = [(batch.rows, batch.length) for batch, _ in drain(scheduler, lambda _: 0.001)]
    assert batches == [(2, 100), (4, 10)]


def test_a_delay_waits_only_while_the_batch_could_grow():
    scheduler, lane = Scheduler(), queue(max_rows=2, delay_seconds=1.0).lane(0, math.inf, True)
    scheduler.add(lane, Work(0, 1, 5.0))
    assert scheduler.next_batch(5.5) is None and scheduler.wake_at() == 6.0
    scheduler.add(lane, Work(1, 1, 5.5))
    assert scheduler.next_batch(5.5).rows == 2


def test_padding_joins_only_similar_lengths():
    scheduler, lane = Scheduler(), queue().lane(0, math.inf, True, padded=True)
    for length in (10, 500, 11, 505, 12):
        scheduler.add(lane, Work(length, 1, 0.0, length))
    first = scheduler.next_batch(0.0)
    assert [work.job for work in first.pieces] == [10, 11, 12]

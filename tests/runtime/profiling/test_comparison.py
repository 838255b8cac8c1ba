"""Profiles are compared on runs that did the same work, or not at all."""

import pytest

from opserve.runtime.core.traces import NodeTime, RunTrace
from opserve.runtime.profiling.comparison import compare
from opserve.runtime.profiling.pipelines import chained_runs
from opserve.runtime.profiling.report import Profile


def run_of(shape, name="x", **times):
    nodes = [NodeTime(op.lower(), op, "CPU", 0, us, us) for op, us in times.items()]
    return RunTrace(0, sum(times.values()), shape[0], nodes, {name: shape})


def live(*runs, timing="compute"):
    return Profile(list(runs), "cpu", timing)


def test_a_comparison_is_per_run():
    changed = compare(live(*3 * [run_of((1,), Conv=20, Cast=5)]), live(run_of((1,), Conv=40, Relu=1)))
    assert [(op["op_type"], op["ratio"]) for op in changed["ops"]] == [
        ("Conv", pytest.approx(0.5)),
        ("Cast", None),
        ("Relu", 0),
    ]
    assert changed["declined"] is None


def test_another_mix_of_batches_does_not_hide_a_slower_version():
    def runs(cost, sizes):
        return live(*(run_of((rows, 4), Conv=cost * rows) for rows in sizes))

    changed = compare(runs(6, [1] * 14 + [512, 7]), runs(1, [512] * 15 + [1]))
    assert changed["run"]["ratio"] == pytest.approx(6)
    assert changed["runs"] == changed["baseline_runs"] == 2
    assert changed["batch_rows"] == changed["baseline_batch_rows"] == 256.5


def test_an_image_in_another_layout_is_the_same_work():
    changed = compare(live(run_of((2, 8, 8, 3), "pixels", Conv=3)), live(run_of((2, 3, 8, 8), Conv=2)))
    assert changed["run"]["ratio"] == pytest.approx(1.5)


ONE = run_of((1, 16), Conv=1)


def pipeline(second):
    return live(*chained_runs([("a", [ONE]), ("b", [second])]))


@pytest.mark.parametrize(
    ("profile", "baseline", "reason"),
    [
        (live(ONE), live(run_of((512, 16), Conv=9)), "ran x[1, 16], but the baseline ran x[512, 16]"),
        (live(ONE), live(run_of((1, 400), Conv=9)), "x[1, 400]"),
        (live(ONE), live(run_of((16, 1), Conv=9)), "x[16, 1]"),
        (pipeline(ONE), pipeline(run_of((64, 16), Conv=9)), "b/x[64, 16]"),
        (live(ONE), live(ONE, timing="launch"), "the baseline has launch times"),
        (live(ONE), live(), "the baseline has no live runs"),
        (live(), live(ONE), "this version has no live runs"),
    ],
)
def test_unlike_runs_are_declined_with_the_reason(profile, baseline, reason):
    declined = compare(profile, baseline)
    assert reason in declined["declined"]
    assert declined["ops"] == [] and set(declined["run"].values()) == {None}

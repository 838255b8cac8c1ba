"""Two profiles side by side. Only runs that did the same work are compared."""

from collections.abc import Sequence

from opserve.runtime.core.tensors import Shape
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.profiling.report import Profile, Report, category, summarize

_IMAGE_RANK = 4
_SHAPES_NAMED = 3
_NO_CHANGE = dict.fromkeys(("seconds", "baseline_seconds", "change_seconds", "ratio"))


def compare(profile: Profile, baseline: Profile) -> Report:
    """Compares two profiles by op type, the largest change first. All times and calls are per run.

    `ratio` is the profile's time over the baseline's, or None if the baseline spent none. If no runs have
    equal input shapes, `declined` gives the reason and there are no figures.
    """
    pairs = _like_runs(profile.runs, baseline.runs) if profile.timing == baseline.timing else []
    ours, theirs = summarize([run for run, _ in pairs]), summarize([run for _, run in pairs])
    our_ops, their_ops = ({op["op_type"]: op for op in side["ops"]} for side in (ours, theirs))

    def change(seconds: float, baseline_seconds: float) -> Report:
        now, before = seconds / len(pairs), baseline_seconds / len(pairs)
        ratio = now / before if before else None
        return {"seconds": now, "baseline_seconds": before, "change_seconds": now - before, "ratio": ratio}

    absent = {"seconds": 0.0, "calls": 0}
    ops = []
    for op_type in our_ops | their_ops:
        op, baseline_op = our_ops.get(op_type, absent), their_ops.get(op_type, absent)
        ops.append(
            {
                "op_type": op_type,
                "category": category(op_type),
                "calls": op["calls"] / len(pairs),
                "baseline_calls": baseline_op["calls"] / len(pairs),
                **change(op["seconds"], baseline_op["seconds"]),
            }
        )
    return {
        "declined": None if pairs else _why_not(profile, baseline),
        "runs": ours["runs"],
        "baseline_runs": theirs["runs"],
        "batch_rows": ours["batch_rows"],
        "baseline_batch_rows": theirs["batch_rows"],
        "run": change(ours["run_seconds"], theirs["run_seconds"]) if pairs else _NO_CHANGE,
        "ops": sorted(ops, key=lambda op: -abs(op["change_seconds"])),
    }


def _like_runs(runs: Sequence[RunTrace], baseline: Sequence[RunTrace]) -> list[tuple[RunTrace, RunTrace]]:
    """Pairs of runs with equal input shapes. No run is used twice, so both sides have the same mix."""
    unpaired: dict[tuple[Shape, ...], list[RunTrace]] = {}
    for run in baseline:
        unpaired.setdefault(_work(run), []).append(run)
    return [(run, alike.pop()) for run in reversed(runs) if (alike := unpaired.get(_work(run)))]


def _work(run: RunTrace) -> tuple[Shape, ...]:
    """A run's input shapes, without the names and image layouts, which may differ between versions."""
    return tuple(
        (shape[0], *sorted(shape[1:])) if len(shape) >= _IMAGE_RANK else shape
        for _, shape in sorted(run.input_shapes.items())
    )


def _why_not(profile: Profile, baseline: Profile) -> str:
    for whose, side in (("this version", profile), ("the baseline", baseline)):
        if not side.runs:
            return f"{whose} has no {side.source} runs"
    if profile.timing != baseline.timing:
        return (
            f"this version has {profile.timing} times from {profile.device}, "
            f"but the baseline has {baseline.timing} times from {baseline.device}"
        )
    return (
        f"no {profile.source} runs have the same batch size and input shapes: this version ran "
        f"{_shapes_text(profile.runs)}, but the baseline ran {_shapes_text(baseline.runs)}"
    )


def _shapes_text(runs: Sequence[RunTrace]) -> str:
    each_run = (" ".join(f"{name}{list(shape)}" for name, shape in run.input_shapes.items()) for run in runs)
    distinct = list(dict.fromkeys(each_run))
    return " and ".join(distinct[:_SHAPES_NAMED]) + (" and more" if distinct[_SHAPES_NAMED:] else "")

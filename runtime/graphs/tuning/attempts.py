"""Lists the candidates for a version, tries one of them, and makes a chosen one again."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from opserve.runtime.core import host
from opserve.runtime.core.candidates import Attempt, MadeBuild, Offer, Recipe, RecipeStep, Subject
from opserve.runtime.core.comparison import Comparison
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.graphs.tuning.bench import Bench, Row
from opserve.runtime.graphs.tuning.kind import Kind, all_kinds
from opserve.runtime.graphs.tuning.timing import Timing, time_in_turns
from opserve.runtime.graphs.tuning.workpiece import Workpiece

# A build that lets requests merge is also timed at this size, since the sizes in use cannot show its gain.
_MERGED_ROWS = 8


def list_candidates(subject: Subject, tolerance: float) -> list[Offer]:
    piece = Workpiece(subject)
    return [
        Offer(kind.name, kind.is_exact, kind.is_base)
        for kind in all_kinds().values()
        if (kind.is_exact or tolerance > 0) and kind.applies(piece)
    ]


def make_build(subject: Subject, recipe: Recipe, folder: Path) -> MadeBuild:
    return _finished(_following(subject, recipe), recipe, folder)


def try_candidate(
    subject: Subject,
    kind_name: str,
    base: Attempt | None,
    samples: list[list[Tensor]],
    batch_sizes: Sequence[int],
    tolerance: float,
    folder: Path,
) -> Attempt:
    host.keep_freed_memory()
    kind = _kind(kind_name)
    below = (base and base.made) or MadeBuild(subject.original, (), True)
    name = " + ".join([*(step.kind for step in below.recipe), kind.name])
    try:
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            bench = Bench(subject, samples, tolerance, Path(drafts))
            made = _make(kind, below.recipe, bench, folder)
        expected = bench.expect(bench.held_out)
        comparison = bench.compare(bench.open(made.build), expected)
        timing = _time(bench, below, made, [row for row, _ in expected], batch_sizes)
    except InvalidError as error:
        return Attempt(name, str(error))
    allowed = 0.0 if made.is_exact else tolerance
    is_accepted = comparison.is_within(allowed) and timing.is_gain
    reason = f"{_on_accuracy(comparison, allowed)}; {_on_speed(timing, below.recipe)}"
    speedup = timing.speedup * ((base and base.made and base.speedup) or 1.0)
    return Attempt(name, reason, made if is_accepted else None, speedup, comparison)


def _kind(name: str) -> Kind:
    if name not in all_kinds():
        raise InvalidError(f"there is no candidate named '{name}'")
    return all_kinds()[name]


def _following(subject: Subject, recipe: Recipe) -> Workpiece:
    piece = Workpiece(subject)
    for step in recipe:
        _kind(step.kind).apply(piece, step.choices)
    return piece


def _finished(piece: Workpiece, recipe: Recipe, folder: Path) -> MadeBuild:
    piece.finish(folder)
    return MadeBuild(piece.build, recipe, all(_kind(step.kind).is_exact for step in recipe))


def _make(kind: Kind, below: Recipe, bench: Bench, folder: Path) -> MadeBuild:
    if not (kind.is_exact or bench.calibration):
        raise InvalidError("a narrower build needs at least 2 distinct real samples; 32 or more are better")
    piece = _following(bench.subject, below)
    choices = kind.choose(piece, bench) if kind.choose else {}
    kind.apply(piece, choices)
    return _finished(piece, (*below, RecipeStep(kind.name, choices)), folder)


def _time(bench: Bench, below: MadeBuild, made: MadeBuild, rows: list[Row], sizes: Sequence[int]) -> Timing:
    """On a CPU the gain is measured on one thread, where other work on the host does not blur it.

    A second measurement, with all the device's threads, counts only if it shows clearly less.
    """
    device = bench.subject.device
    sizes = [*(sizes or [1]), *([_MERGED_ROWS] if made.build.any_batch > below.build.any_batch else [])]

    def work(each: MadeBuild, on: Device) -> Callable[[], object]:
        engine = bench.open(each.build, on)
        runs = [feeds for size in sizes for feeds in bench.runs(each.build, rows, size)]
        return lambda: [engine.run(feeds) for feeds in runs]

    def measure(on: Device) -> Timing:
        return time_in_turns(work(below, on), work(made, on), on)

    if device.is_accelerator or device.threads == 1:
        return measure(device)
    alone = measure(device.with_one_thread())
    if alone.is_gain and (together := measure(device)).highest < alone.lowest:
        return together
    return alone


def _on_accuracy(comparison: Comparison, tolerance: float) -> str:
    if not comparison.unequal_answers:
        return "its answers are equal to rounding"
    worst = max(comparison.outputs, key=comparison.output_errors.__getitem__)
    error = f"the error of '{worst}' is {comparison.error:.3g}"
    if not tolerance:
        return f"{error}, which is more than rounding"
    return f"{error}, {'within' if comparison.is_within(tolerance) else 'above'} the tolerance {tolerance:g}"


def _on_speed(timing: Timing, below: Recipe) -> str:
    speed = f"it runs at {timing.speedup:.2f} times the speed of {'its base' if below else 'the original'}"
    return speed if timing.is_gain or timing.speedup < 1 else f"{speed}, which is no clear gain"

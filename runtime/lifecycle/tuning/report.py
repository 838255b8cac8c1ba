"""What users are told of a version's tuning."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from opserve.runtime.lifecycle.tuning.choices import Finding
from opserve.runtime.lifecycle.tuning.tuning import Tuning

TuningState = Literal["off", "waiting", "searching", "tuned", "reverted"]

_ORIGINAL = Finding("original", "the model as it was given", True, 1.0, 0.0)


class Candidate(Finding, frozen=True, kw_only=True):
    device: str
    serving: bool
    # For a narrower build that serves: its error in the latest checks of live traffic.
    live_error: float | None = None


class SearchProgress(msgspec.Struct):
    done: int
    total: int


class TuningReport(msgspec.Struct):
    tolerance: float
    state: TuningState
    reason: str
    # How many live requests are held in memory, for a search.
    samples: int
    progress: SearchProgress | None
    candidates: list[Candidate]


def report_on(tunings: Sequence[Tuning], tolerance: float, is_automatic: bool) -> TuningReport:
    search = next((each.search for each in tunings if each.search), None)
    return TuningReport(
        tolerance,
        *_state(tunings, is_automatic),
        max((each.usage.samples for each in tunings), default=0),
        SearchProgress(len(search.findings), search.total) if search else None,
        [candidate for each in tunings for candidate in _candidates(each)],
    )


def _state(tunings: Sequence[Tuning], is_automatic: bool) -> tuple[TuningState, str]:
    choices = [each.choice for each in tunings if each.choice]
    if not tunings:
        return "off", "each step of a pipeline is tuned as its own model"
    if any(each.search for each in tunings):
        return "searching", "candidates are being made, compared and timed"
    if reverted := next((each.reverted for each in choices if each.reverted), ""):
        return "reverted", reverted
    if serving := next((each.serving.finding for each in tunings if each.serving), None):
        return "tuned", f"'{serving.name}' serves, at {serving.speedup:.2f} times the original's speed"
    if choices:
        return "tuned", "no candidate that was tried is both within the tolerance and clearly faster"
    if not is_automatic:
        return "off", "the server runs with --no-tuning, so it searches only when asked"
    return "waiting", "a search starts once the model has had enough traffic, or when asked for"


def _candidates(tuning: Tuning) -> Iterator[Candidate]:
    serving = tuning.serving.finding if tuning.serving else _ORIGINAL
    findings = tuning.choice.findings if tuning.choice else tuning.search.findings if tuning.search else []
    for each in (_ORIGINAL, *findings):
        is_serving = each.name == serving.name
        yield Candidate(
            **msgspec.structs.asdict(each),
            device=tuning.device.name,
            serving=is_serving,
            live_error=tuning.live_error if is_serving else None,
        )

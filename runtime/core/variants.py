"""The request for an adapted variant of a model, and the report on a quantized one."""

import math
from typing import Annotated, Any

import msgspec

from opserve.runtime.core.errors import InvalidError

DEFAULT_TOLERANCE = 0.02
# One number for all channels, or one for each.
# An integer is not converted, since a float would round a time in nanoseconds.
PerChannel = int | float | Annotated[list[int | float], msgspec.Meta(min_length=1)]


class InputSteps(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Clients send `datatype` in `layout`; the model gets (x * scale - mean) / deviation in its own."""

    layout: str | None = None
    model_layout: str | None = None
    datatype: str | None = None
    scale: PerChannel = 1.0
    mean: PerChannel = 0.0
    deviation: PerChannel = 1.0

    def __post_init__(self) -> None:
        for field in ("scale", "mean", "deviation"):
            given = getattr(self, field)
            numbers = given if isinstance(given, list) else [given]
            if any(isinstance(each, int) and not -(1 << 63) <= each < 1 << 64 for each in numbers):
                raise ValueError(f"'{field}' is an integer beyond 64 bits; write it as a float, such as 1e20")
            if not all(map(math.isfinite, numbers)):
                raise ValueError(f"'{field}' must be finite")
            if field == "deviation" and 0 in numbers:
                raise ValueError("'deviation' must not be 0")


class OutputSteps(msgspec.Struct, forbid_unknown_fields=True):
    top_k: Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]


class Adaptation(msgspec.Struct, forbid_unknown_fields=True):
    inputs: dict[str, InputSteps] = {}
    outputs: dict[str, OutputSteps] = {}


class QuantizeReport(msgspec.Struct):
    """`error` is the worst of `output_errors`, on the held-out samples; it is infinite for a new NaN.

    An output's error is the L2 norm of its change over the L2 norm of its original values, or if it is
    not of a float type, the share of its values that changed. The times are of one run, at their best.
    """

    accepted: bool
    reason: str
    error: float
    output_errors: dict[str, float]
    tolerance: float
    speedup: float
    baseline_seconds: float
    quantized_seconds: float
    calibration_samples: int
    held_out_samples: int
    # Of the nodes that multiply by weights: how many compute in INT8, and how many stay as they were.
    quantized_nodes: int
    float_nodes: int


def parse_adaptation(body: Any) -> Adaptation:
    """Also takes "std" for "deviation", and a list of objects with a "name" in place of either map."""
    if isinstance(body, dict):
        body = {side: _by_name(side, entries) for side, entries in body.items() if entries is not None}
    try:
        steps = msgspec.convert(body, Adaptation)
    except msgspec.ValidationError as error:
        raise InvalidError(
            f"the adaptation is not valid: {error}. An input takes layout, model_layout, datatype, scale, "
            "mean and deviation; an output takes top_k"
        ) from None
    if not steps.inputs and not steps.outputs:
        raise InvalidError("the adaptation is empty; name something under 'inputs' or 'outputs'")
    return steps


def _by_name(side: str, entries: Any) -> Any:
    if isinstance(entries, list):
        names = [entry.get("name") if isinstance(entry, dict) else None for entry in entries]
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise InvalidError(f"each entry of '{side}' must be an object with a 'name' of its own")
        entries = {entry["name"]: {k: v for k, v in entry.items() if k != "name"} for entry in entries}
    if not isinstance(entries, dict):
        return entries
    return {name: _with_deviation(entry) for name, entry in entries.items()}


def _with_deviation(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    given = {key: value for key, value in entry.items() if value is not None}
    return {
        "deviation" if key == "std" and "deviation" not in given else key: value
        for key, value in given.items()
    }

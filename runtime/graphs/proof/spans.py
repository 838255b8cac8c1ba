"""Interval arithmetic as the engine computes it, with overflow, infinities and NaN."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# None is a type that is unknown, or whose values are not followed.
Type: TypeAlias = np.dtype[Any] | None

# Covers the rounding of long sums and of approximate kernels.
SLACK = 1.01


class Span(NamedTuple):
    """Every value is from `low` to `high`, which may be infinite, or is NaN if `nan` is set."""

    low: float
    high: float
    nan: bool = False

    @property
    def magnitude(self) -> float:
        return math.inf if self.nan else max(-self.low, self.high)

    @property
    def finite(self) -> bool:
        return self.magnitude < math.inf

    @property
    def point(self) -> float | None:
        return self.low if self.low == self.high and not self.nan else None

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high


ANY = Span(-math.inf, math.inf, True)
ZERO, UNIT, FRACTION = Span(0.0, 0.0), Span(1.0, 1.0), Span(0.0, 1.0)


def exactly(value: float) -> Span:
    return ANY if math.isnan(value) else Span(value, value)


def within(magnitude: float) -> Span:
    """A bound on a sum. Where it is not finite, terms of both signs may overflow and leave NaN."""
    return Span(-magnitude * SLACK, magnitude * SLACK) if magnitude < math.inf else ANY


def hull(*spans: Span) -> Span:
    return Span(min(s.low for s in spans), max(s.high for s in spans), any(s.nan for s in spans))


def largest(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).max)


def fit(span: Span, dtype: Type) -> Span:
    """What a result may be in this type. The engine may also keep it in a wider one."""
    if dtype is None:
        return ANY
    if dtype.kind == "b":
        return UNIT if not span.holds(0) else ZERO if span == ZERO else FRACTION
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        if span.nan or span.low < limits.min or span.high > limits.max:
            return Span(float(limits.min), float(limits.max))
        return Span(float(math.trunc(span.low)), float(math.trunc(span.high)))
    with np.errstate(all="ignore"):
        low, high = float(dtype.type(span.low)), float(dtype.type(span.high))
    return Span(min(span.low, low), max(span.high, high), span.nan)


def add(left: Span, right: Span) -> Span:
    if (left.high, right.low) == (math.inf, -math.inf) or (left.low, right.high) == (-math.inf, math.inf):
        return ANY
    return Span(left.low + right.low, left.high + right.high, left.nan or right.nan)


def negate(span: Span) -> Span:
    return Span(-span.high, -span.low, span.nan)


def multiply(left: Span, right: Span) -> Span:
    if (left.holds(0) and not right.finite) or (right.holds(0) and not left.finite):
        return ANY
    corners = [one * other for one in left[:2] for other in right[:2]]
    return Span(min(corners), max(corners), left.nan or right.nan)


def _divide(top: Span, bottom: Span) -> Span:
    if bottom.holds(0) or not (top.finite or bottom.finite):
        return ANY
    corners = [one / other for one in top[:2] for other in bottom[:2]]
    return Span(min(corners), max(corners), top.nan or bottom.nan)


def _absolute(span: Span) -> Span:
    return Span(max(span.low, -span.high, 0.0), max(-span.low, span.high), span.nan)


def _power(base: Span, exponent: Span) -> Span:
    if (power := exponent.point) is not None and power > 0 and power.is_integer():
        base = base if power % 2 else _absolute(base)
    elif base.low <= 0 or not (base.finite and exponent.finite):
        return ANY
    with np.errstate(all="ignore"):
        corners = np.power.outer(base[:2], exponent[:2])
    return Span(float(corners.min()), float(corners.max()), base.nan)


def _rising(function: Callable[[float], float], least: float = -math.inf) -> Callable[[Span], Span]:
    """For a function that never falls, and is NaN below `least`."""

    def apply(span: Span) -> Span:
        with np.errstate(all="ignore"):
            ends = float(function(span.low)), float(function(span.high))
        return Span(*ends, span.nan) if span.low >= least else ANY

    return apply


def _squashed(low: float) -> Callable[[Span], Span]:
    return lambda span: Span(low * SLACK, SLACK, not span.finite)


def _extreme(pick: Callable[[float, float], float]) -> Callable[..., Span]:
    def pair(left: Span, right: Span) -> Span:
        if left.nan or right.nan:  # Kernels differ on whether NaN wins.
            return hull(left, right)
        return Span(pick(left.low, right.low), pick(left.high, right.high))

    return lambda *spans: reduce(pair, spans)


def _truth(always: bool, never: bool, *operands: Span) -> Span:
    return ZERO if never else UNIT if always and not any(span.nan for span in operands) else FRACTION


def _less(left: Span, right: Span) -> Span:
    return _truth(left.high < right.low, left.low >= right.high, left, right)


def _at_most(left: Span, right: Span) -> Span:
    return _truth(left.high <= right.low, left.low > right.high, left, right)


def _equal(left: Span, right: Span) -> Span:
    return _truth(left.point is not None and left == right, left.high < right.low or left.low > right.high)


maximum, minimum = _extreme(max), _extreme(min)

# Ops whose result is a boolean.
TESTS: dict[str, Callable[..., Span]] = {
    "And": minimum,
    "Or": maximum,
    "Xor": lambda left, right: _absolute(add(left, negate(right))),
    "Not": lambda span: add(UNIT, negate(span)),
    "Equal": _equal,
    "Less": _less,
    "LessOrEqual": _at_most,
    "Greater": lambda left, right: _less(right, left),
    "GreaterOrEqual": lambda left, right: _at_most(right, left),
    "IsNaN": lambda span: _truth(False, not span.nan),
    "IsInf": lambda span: _truth(False, span.finite),
}
FUNCTIONS: dict[str, Callable[..., Span]] = {
    **TESTS,
    "Abs": _absolute,
    "Add": add,
    "Ceil": _rising(np.ceil),
    "Div": _divide,
    "Exp": lambda span: hull(ZERO, _rising(lambda value: np.exp(value) * SLACK)(span)),
    "Floor": _rising(np.floor),
    "Log": _rising(np.log, 0),
    "Max": maximum,
    "Min": minimum,
    "Mul": multiply,
    "Neg": negate,
    "Pow": _power,
    "Reciprocal": lambda span: _divide(UNIT, span),
    "Relu": lambda span: maximum(span, ZERO),
    "Round": _rising(np.rint),
    "Softplus": lambda span: within(span.magnitude + 1),
    "Sqrt": _rising(np.sqrt, 0),
    "Sub": lambda left, right: add(left, negate(right)),
    "Sum": lambda *spans: add(*spans) if len(spans) == 2 else within(sum(s.magnitude for s in spans)),
    "Where": lambda test, yes, no: yes if test == UNIT else no if test == ZERO else hull(yes, no),
    **dict.fromkeys(("Sigmoid", "HardSigmoid"), _squashed(0)),
    **dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), _squashed(-1)),
}


def total(terms: Sequence[Span], dtype: Type) -> Span:
    return reduce(lambda left, right: fit(add(left, right), dtype), terms)

"""Measures how far one model's answers are from another's, over any number of requests."""

import math
import re
from collections.abc import Mapping

import msgspec
import numpy as np

from opserve.runtime.core import rounding
from opserve.runtime.core.tensors import DATATYPES, FLOATS, Array

# No smaller value is taken for a sentinel. The smallest in common use is -10,000.
_SENTINELS_FROM = 9000.0
# A shorter row is a few scores, whose direction says little.
_VECTOR_FROM = 16
# An output with such a name holds features, so its largest value names no class.
_FEATURES = re.compile("embed|hidden|pool|feature|state|present", re.IGNORECASE)


class OutputChange(msgspec.Struct):
    """Sums for one output: of squares if it is of a float type, and otherwise counts of values."""

    is_float: bool
    change: float = 0.0
    size: float = 0.0
    # Sentinels are summed apart, because their size would hide any change in the other values.
    sentinel_change: float = 0.0
    sentinel_size: float = 0.0

    @property
    def error(self) -> float:
        ratio = max(_ratio(self.change, self.size), _ratio(self.sentinel_change, self.sentinel_size))
        return math.sqrt(ratio) if self.is_float else ratio


class Comparison(msgspec.Struct):
    """Running totals, which hold no values of any answer. They can be sent to another process and merged.

    An output's error is the L2 norm of its change over the L2 norm of its expected values. If it is not of
    a float type, its error is the share of its values that changed. A new NaN makes the error infinite.
    """

    answers: int = 0
    outputs: dict[str, OutputChange] = {}
    # How many answers differed by more than rounding.
    unequal_answers: int = 0
    # Over the rows of all outputs that are vectors; None if there are none.
    lowest_cosine: float | None = None
    # Of the rows of outputs that are scores: how many there were, and how many kept their best class.
    ranked_rows: int = 0
    agreeing_rows: int = 0

    @property
    def output_errors(self) -> dict[str, float]:
        return {name: each.error for name, each in self.outputs.items()}

    @property
    def error(self) -> float:
        """The error of the worst output."""
        return max(self.output_errors.values(), default=0.0)

    @property
    def top1_agreement(self) -> float | None:
        return self.agreeing_rows / self.ranked_rows if self.ranked_rows else None

    def is_within(self, tolerance: float) -> bool:
        """A tolerance of 0 asks for answers that are equal to rounding, and those meet every tolerance."""
        return not self.unequal_answers or self.error <= tolerance

    def add(self, expected: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        """Counts one request's outputs. One that `actual` lacks, or has in another shape, is wholly wrong."""
        is_equal = [self._add_output(name, old, actual.get(name)) for name, old in expected.items()]
        self.answers += 1
        self.unequal_answers += not all(is_equal)

    def merge(self, other: "Comparison") -> None:
        self.answers += other.answers
        self.unequal_answers += other.unequal_answers
        self.ranked_rows += other.ranked_rows
        self.agreeing_rows += other.agreeing_rows
        if other.lowest_cosine is not None:
            self._note_cosine(other.lowest_cosine)
        for name, theirs in other.outputs.items():
            ours = self.outputs.setdefault(name, OutputChange(theirs.is_float))
            ours.change += theirs.change
            ours.size += theirs.size
            ours.sentinel_change += theirs.sentinel_change
            ours.sentinel_size += theirs.sentinel_size

    def _add_output(self, name: str, old: Array, new: Array | None) -> bool:
        """Returns whether the output is equal to rounding."""
        sums = self.outputs.setdefault(name, OutputChange(_is_float(old)))
        if new is not None and (new.shape != old.shape or _is_float(new) != _is_float(old)):
            new = None
        if not _is_float(old):
            changed = (old.size or 1) if new is None else int((old != new).sum())
            sums.change += changed
            sums.size += old.size or 1
            return not changed
        before = old.astype(np.float64)
        is_finite = np.isfinite(before)
        is_ordinary = is_finite & (np.abs(before) < _SENTINELS_FROM)
        if (is_finite != is_ordinary).any():
            is_ordinary |= np.abs(before) <= rounding.largest_ordinary(before)
        is_sentinel = is_finite & ~is_ordinary
        size = _energy(before[is_ordinary])
        sums.size += size
        if new is None:
            sums.change += size or 1.0
            return False
        after = new.astype(np.float64)
        with np.errstate(all="ignore"):
            sums.change += _energy((after - before)[is_ordinary])
            if not np.array_equal(before[~is_finite], after[~is_finite], equal_nan=True):
                sums.change = math.inf
            if is_sentinel.any():
                # Each sentinel counts by its relative change, since the square of one may not be finite.
                sums.sentinel_change += _energy(after[is_sentinel] / before[is_sentinel] - 1)
                sums.sentinel_size += int(is_sentinel.sum())
            if old.ndim > 1 and old.size:
                self._add_rows(name, before, after, is_ordinary)
        return bool(rounding.close(old, new).all())

    def _add_rows(self, name: str, before: Array, after: Array, is_ordinary: Array) -> None:
        """Rows run along the last axis. An output of four or more axes is an image, and has none."""
        width = before.shape[-1] if before.ndim < 4 else 0
        if width > 1 and not _FEATURES.search(name):
            agrees = before.argmax(-1) == after.argmax(-1)
            self.ranked_rows += agrees.size
            self.agreeing_rows += int(agrees.sum())
        if width >= _VECTOR_FROM:
            old, new = np.where(is_ordinary, before, 0), np.where(is_ordinary, after, 0)
            lengths = np.linalg.norm(old, axis=-1)
            cosines = np.nan_to_num((old * new).sum(-1) / lengths / np.linalg.norm(new, axis=-1))
            if lengths.any():
                self._note_cosine(float(cosines[lengths > 0].min()))

    def _note_cosine(self, cosine: float) -> None:
        self.lowest_cosine = min(cosine, 1.0 if self.lowest_cosine is None else self.lowest_cosine)


def _is_float(array: Array) -> bool:
    return DATATYPES.get(array.dtype) in FLOATS


def _energy(values: Array) -> float:
    # A dot product would wake the BLAS library's threads.
    total = float(np.square(values).sum())
    return math.inf if math.isnan(total) else total


def _ratio(change: float, size: float) -> float:
    if not change:
        return 0.0
    return change / size if size and math.isfinite(change) else math.inf

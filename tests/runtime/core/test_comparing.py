import math

import msgspec
import numpy as np
import pytest

from opserve.runtime.core.comparison import Comparison


def compared(old, new):
    comparison = Comparison()
    comparison.add(*({name: np.array(values) for name, values in side.items()} for side in (old, new)))
    return comparison


def test_the_error_of_each_kind_of_output():
    old = {"score": [3.0, 4.0, -math.inf], "label": [1, 2, 3, 4], "lost": [1.0], "boxes": [1.0, 1.0]}
    new = {"score": [3.0, 4.5, -math.inf], "label": [1, 2, 3, 9], "lost": [math.nan], "boxes": [1.0]}
    errors = compared(old | {"gone": ["a"]}, new).output_errors
    assert errors == pytest.approx({"score": 0.1, "label": 0.25, "lost": math.inf, "boxes": 1, "gone": 1})


@pytest.mark.parametrize("sentinel", [-1e4, -1e9, -3.4e38, -math.inf, math.nan])
def test_a_sentinel_hides_no_change(sentinel):
    comparison = compared({"y": [[3.0, 4.0, sentinel]]}, {"y": [[3.0, 4.5, sentinel]]})
    assert comparison.error == pytest.approx(0.1) and not comparison.is_within(0.05)
    assert compared({"y": [[3.0, 4.0, sentinel]]}, {"y": [[3.0, 4.0, 0.0]]}).error >= 1


def test_large_values_are_no_sentinels():
    assert compared({"price": [3e5, 4e5]}, {"price": [3e5, 4.5e5]}).error == pytest.approx(0.1)


def test_a_tolerance_of_zero_allows_rounding_only():
    old = np.random.default_rng(0).normal(size=(100, 100)).astype("f")
    assert compared({"y": old}, {"y": old * np.float32(1 + 1e-6)}).is_within(0)
    new = old.copy()
    new[0, 0] += 0.05
    assert compared({"y": old}, {"y": new}).is_within(0.001)
    assert not compared({"y": old}, {"y": new}).is_within(0)


def test_parts_from_other_processes_add_up_to_the_whole():
    random = np.random.default_rng(0)
    old = random.normal(size=(3, 20, 32))
    new = old + random.normal(size=old.shape) / 4
    total = Comparison()
    for before, after in zip(old, new, strict=True):
        sent = msgspec.msgpack.encode(compared({"logits": before}, {"logits": after}))
        total.merge(msgspec.msgpack.decode(sent, type=Comparison))
    cosines = (old * new).sum(-1) / np.linalg.norm(old, axis=-1) / np.linalg.norm(new, axis=-1)
    assert total.answers == 3
    assert total.error == pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old))
    assert total.lowest_cosine == pytest.approx(cosines.min())
    assert 1 > total.top1_agreement == pytest.approx((old.argmax(-1) == new.argmax(-1)).mean())


def test_figures_that_mean_nothing_are_left_out():
    score = compared({"y": [[1.0], [2.0]]}, {"y": [[1.0], [2.5]]})
    assert (score.lowest_cosine, score.top1_agreement) == (None, None)
    vector = compared({"embedding": np.ones((2, 32))}, {"embedding": np.ones((2, 32))})
    assert (vector.lowest_cosine, vector.top1_agreement) == (pytest.approx(1), None)

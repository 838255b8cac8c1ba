"""Whatever the proof accepts among random graphs must give equal answers alone and merged."""

import contextlib

import numpy as np
import pytest

from opserve.runtime.graphs.proof import prove
from tests.runtime.graphs.proof.oracle import ENGINE_ERRORS, assert_holds, assert_pads, runner
from tests.runtime.graphs.proof.random_graphs import MaskedGraph, RandomGraph

# Sizes repeat on purpose, so that an axis can be mistaken for another.
INPUTS = [
    (["N", 4], (4, 4)),
    (["N", 2, 4], (2, 2, 4)),
    (["N", "L", 2], (2, 4, 2)),
    (["L", "batch", 4], (4, 4, 4)),
    (["N", 1, 2], (1, 1, 2)),
    ([4, 4], (4, 4)),
    ([2, 2, 4], (2, 2, 4)),
]


def grown(graph, trial, may_stay):
    """Each valid graph met while growing one, with its plan. A step is undone unless the plan may stay."""
    for _ in range(25):
        kept = len(graph.nodes), len(graph.weights)
        name = graph.grow()
        model = graph.model(name)
        try:
            run = runner(model)
            result = run(trial)[name]
        except ENGINE_ERRORS:
            result = np.empty(0)
        if 0 < result.size < 2000 and 0 < result.ndim < 6:
            plan = prove(model)
            yield model, plan, run
            if may_stay(plan):
                graph.shapes[name] = result.shape
                continue
        del graph.nodes[kept[0] :], graph.weights[kept[1] :]


SEEDS = [range(42), pytest.param(range(42, 200), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS)
def test_accepted_graphs_keep_rows_apart(seeds):
    verdicts = []
    for seed in seeds:
        declared, shape = INPUTS[seed % len(INPUTS)]
        graph = RandomGraph(seed, {"x": declared}, {"x": shape})
        # A refusal at the output alone may be undone by a later step, as when rows are unfolded.
        steps = grown(graph, {"x": graph.floats(*shape)}, lambda p: p.independent or "output" in p.reason)
        for model, plan, run in steps:
            # Some graphs reject other values or sizes even alone, which is no fault of merging.
            with contextlib.suppress(*ENGINE_ERRORS):
                if plan.independent:
                    assert_holds(model, plan, run, other=4)
                verdicts.append(plan.independent)
    assert min(verdicts.count(True), verdicts.count(False)) > 3 * len(seeds)


@pytest.mark.parametrize("seeds", SEEDS)
def test_graphs_accepted_for_padding_ignore_it(seeds):
    verdicts = []
    for seed in seeds:
        declared = {"mask": ["N", "L"], "x": ["N", "L", 4]}
        graph = MaskedGraph(seed, declared, {"mask": (2, 4), "x": (2, 4, 4)})
        # Unlike a caller's floats, integers are known to be finite.
        graph.shapes[graph.node("Cast", graph.node("Cast", "x", to=3), to=1)] = (2, 4, 4)
        trial = {"x": 3 * graph.floats(2, 4, 4), "mask": np.float32([[1, 1, 0, 0], [1, 1, 1, 1]])}
        for _, plan, run in grown(graph, trial, lambda plan: plan.padding is not None):
            if plan.padding:
                assert_pads(run, plan.padding, trial)
            verdicts.append(plan.padding is not None)
    assert min(verdicts.count(True), verdicts.count(False)) > 3 * len(seeds)

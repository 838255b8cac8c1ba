"""Each op that has a rule is run beside hostile rows, along every axis that its rule accepts as the batch."""

import re

import pytest

from opserve.runtime.graphs.proof import prove
from opserve.runtime.graphs.proof.idioms import IDIOM
from opserve.runtime.graphs.proof.rules import refused
from opserve.runtime.graphs.proof.step import RULES
from tests.runtime.graphs.proof.op_cases import CASES, SIZES
from tests.runtime.graphs.proof.oracle import ENGINE_ERRORS, assert_holds, parse, runner

# Their rules only give the reason for a refusal.
NEVER_MERGED = {key for key, rule in RULES.items() if rule.__module__ == refused.__name__}
NEVER_MERGED |= {("", "StringSplit"), ("com.microsoft", "Tokenizer")}
# The stand-ins for idioms are no ops of a model; their cases are in test_verdicts.py.
IDIOMS = {key for key in RULES if key[0] == IDIOM}
# onnxruntime has these for accelerators only.
NO_CPU_KERNEL = {("com.microsoft", "BiasAdd"), ("com.microsoft", "GroupNorm")}


def variants(inputs, body, opset, outputs, weights):
    """The case's model with each of its axes in turn as the batch."""
    for letter in dict.fromkeys(re.findall("[A-E]", inputs)):
        sizes = SIZES | {letter: "batch"}
        signature = re.sub("[A-E]", lambda found, sizes=sizes: str(sizes[found[0]]), inputs)
        model = parse(f"({signature}) => ({', '.join(outputs)})", body, opset, **weights)
        if "TreeEnsemble<" in body:
            model.opset_import[2].version = 5
        yield letter, model


@pytest.fixture(scope="module")
def results():
    """The ops that were proved and run, and the cases that went wrong."""
    tried, wrong = set(), []
    for case in CASES:
        for letter, model in variants(*case):
            plan = prove(model)
            if not plan.independent or plan.fixed_rows:
                continue
            try:
                assert_holds(model, plan, runner(model))
            except ENGINE_ERRORS:
                continue
            except AssertionError as error:
                wrong.append((case[:2], letter, str(error)[:300]))
            tried |= {(node.domain, node.op_type) for node in model.graph.node}
    return tried, wrong


def test_no_op_passes_values_between_the_rows_that_its_rule_keeps_apart(results):
    assert not results[1]


def test_every_rule_has_a_case_that_was_proved_and_run(results):
    assert not RULES.keys() - NEVER_MERGED - IDIOMS - NO_CPU_KERNEL - results[0]

"""Ordinary exports merge, pad and trim wherever that is safe, and nowhere else.

What is safe is found by experiment on onnxruntime alone, and compared with what a live server says and does.
"""

import hashlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import assets
from tests.corpus.requests import END_TOKEN, draw
from tests.harness import ROOT, Server, arrays, together

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs the `exports` extra"),
]


@pytest.fixture(scope="module")
def folder():
    sources = (Path(__file__).with_name(name).read_bytes() for name in ("networks.py", "classical.py"))
    return assets.cached(
        f"corpus-{hashlib.sha256(b''.join(sources)).hexdigest()[:16]}",
        lambda target: subprocess.run([sys.executable, "-m", "tests.corpus", target], check=True, cwd=ROOT),
    )


@pytest.fixture(scope="module")
def sessions(folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return {path.stem: open_directly(path, options) for path in sorted(folder.glob("*.onnx"))}


@pytest.fixture(scope="module")
def served(folder, sessions):
    """A server that has seen a real request for each model, which is all that a verdict may wait for."""
    with Server() as server:
        for name, session in sessions.items():
            server.upload(name, folder / f"{name}.onnx")
            if not server.batching(name)["merging"]:
                server.call(name, draw(session, np.random.default_rng(1), [6] * 4))
        yield server


def open_directly(path, options):
    model = onnx.load(path)
    for node in model.graph.node:
        # The default, en_US.UTF-8, is missing on many machines.
        if node.op_type == "StringNormalizer" and all(each.name != "locale" for each in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run(session, request):
    """The outputs as the server gives them, or None if the engine refuses the request."""
    try:
        results = session.run(None, request)
    except Exception:
        return None
    return {
        output.name: np.array([[*row.values()] for row in result]) if isinstance(result, list) else result
        for output, result in zip(session.get_outputs(), results, strict=True)
    }


def is_close(actual, expected):
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-3, atol=2e-4)


def rows_agree(session, lengths, cut):
    """Whether each row of a batch gets the answer that it gets alone, at its real length if `cut`."""
    batch = draw(session, np.random.default_rng(0), lengths)
    merged = run(session, batch)
    for row, length in enumerate(lengths):
        one = {name: value[[row], :length] if cut else value[[row]] for name, value in batch.items()}
        alone = run(session, one)
        if merged is None or alone is None:
            return False
        for name, expected in alone.items():
            if not is_close(merged[name][row:][tuple(map(slice, expected.shape))], expected):
                return False
    return True


def is_text(session):
    return any(each.name == "attention_mask" for each in session.get_inputs())


def test_verdicts_are_never_wrong_and_seldom_timid(served, sessions):
    wrong, timid = [], {}
    for name, session in sessions.items():
        merges = rows_agree(session, [12] * 3, cut=False)
        truth = {
            "merging": merges,
            "padding": merges and is_text(session) and rows_agree(session, [12, 3, 7], True),
        }
        verdict = served.batching(name)
        wrong += [(name, what) for what, is_safe in truth.items() if verdict[what] and not is_safe]
        if any(is_safe and not verdict[what] for what, is_safe in truth.items()):
            timid[name] = verdict["padding_reason" if verdict["merging"] else "reason"]
        assert verdict["padding"] or verdict["padding_reason"], name
    print(f"{len(sessions) - len(timid)} of {len(sessions)} merge and pad wherever that is safe", timid)
    assert len({name.partition(".")[0] for name in sessions}) >= 30
    assert not wrong
    assert len(timid) <= len(sessions) / 10, timid


def test_concurrent_callers_get_the_answers_that_they_would_get_alone(served, sessions):
    random, wrong = np.random.default_rng(2), []
    for name, session in sessions.items():
        requests = [
            draw(session, random, [12]),
            draw(session, random, [11]),
            draw(session, random, [1]),
            draw(session, random, [12, 3, 7]),
            draw(session, random, [9, 30, 10, 29], filler=17),
            draw(session, random, [5], padded_to=48, filler=END_TOKEN),
            draw(session, random, [12, 11], padded_to=12, filler=1),
        ]
        if is_text(session):
            requests.append(
                {key: value[:, ::-1] for key, value in requests[3].items()}
            )  # Padded on the left.
            requests.append(requests[5] | {"attention_mask": np.tri(1, 48, 2, np.int64)})  # No end token.
        elif (first := next(iter(requests[3].values()))).dtype.kind == "f":
            requests.append({key: np.full_like(first, np.nan) for key in requests[3]})
        served.batching(name, max_queue_delay_ms=100, max_batch_size=64)
        replies = together(lambda request, name=name: served.call(name, request), requests)
        for index, (request, reply) in enumerate(zip(requests, replies, strict=True)):
            expected = run(session, request)
            if expected is None or reply.status_code != 200:
                is_right = expected is None and reply.status_code == 400
            else:
                actual = arrays(reply)
                is_right = all(
                    is_close(np.nan_to_num(actual[key]), np.nan_to_num(value))
                    for key, value in expected.items()
                )
            if not is_right:
                wrong.append((name, index, reply.status_code))
    assert not wrong

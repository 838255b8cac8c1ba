import collections
import contextlib
import json

import numpy as np
import onnx
import pytest

from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.core.traces import NodeTime, RunTrace
from opserve.runtime.engines.session import Session
from opserve.runtime.engines.traces import MAX_NESTED_NODES, parse_trace
from opserve.runtime.profiling.report import chrome_trace, summarize

LOOP = """<ir_version: 10, opset_import: ["": 17]>
g (float[N,4] x, int64 n, int64[1] i) => (float[4,?] y) <bool go = {1}, float k = {2}> {
    a = Relu(x)
    b = Loop(n, go, a) <body = body (int64 turn, bool c, float[N,4] s) => (bool c2, float[N,4] s2) {
        c2 = Identity(c)
        q = Mul(s, k)
        s2 = Tanh(q)
    }>
    d = Gather(b, i)
    y = Transpose(d)
}"""


def feeds(rows=2, turns=3, index=0, width=4):
    return {"x": np.ones((rows, width), np.float32), "n": np.array(turns), "i": np.array([index])}


@pytest.fixture
def trace_of(tmp_path):
    def record(*requests):
        onnx.save(onnx.parser.parse_model(LOOP), tmp_path / "loop.onnx")
        session = Session(tmp_path / "loop.onnx", Device(), profile=True)
        for request in requests:
            with contextlib.suppress(InvalidError):
                session.run(request)
        return session.end_profiling()

    return record


def test_a_subgraphs_time_counts_once(trace_of):
    (run,) = parse_trace(trace_of(feeds(), feeds(rows=5)), [None, 5])
    outer = [node for node in run.nodes if node.depth == 0]
    assert [node.op_type for node in outer] == ["Relu", "Loop", "Gather", "Transpose"]
    assert sum(node.self_us for node in run.nodes) == sum(node.duration_us for node in outer)
    assert (run.rows, outer[0].input_shapes, outer[0].output_bytes) == (5, ((5, 4),), 80)


@pytest.mark.parametrize(
    "kinds", ["wfg", "wrg", "rwg", "wgrgfg", "wgfgrg", "wgrfrg", "wgr", "wgf", "grrg", "r", ""]
)
def test_failed_and_refused_runs_do_not_shift_the_others(trace_of, kinds):
    # w: warm-up, g: good, f: fails in a node, r: refused before any node runs.
    faults = {"f": {"index": 99}, "r": {"width": 5}}
    requests = [feeds(rows=size, **faults.get(kind, {})) for size, kind in enumerate(kinds, 1)]
    rows = [size if kind == "g" else None for size, kind in enumerate(kinds, 1)]
    runs = parse_trace(trace_of(*requests), rows)
    assert [(run.rows, run.nodes[0].input_shapes[0][0]) for run in runs] == [(n, n) for n in rows if n]


def test_a_long_loop_keeps_its_totals_in_few_records(trace_of):
    trace = trace_of(feeds(turns=5000))
    (run,) = parse_trace(trace, [2])
    assert len(run.nodes) < MAX_NESTED_NODES + 10
    tanh = [event["dur"] for event in json.loads(trace) if event["args"].get("op_name") == "Tanh"]
    summary = summarize([run])
    (op,) = (op for op in summary["ops"] if op["op_type"] == "Tanh")
    assert (op["calls"], op["seconds"]) == (5000, pytest.approx(sum(tanh) / 1e6))
    assert sum(op["share"] for op in summary["ops"]) == pytest.approx(1)


def test_chrome_slices_nest_on_every_track(trace_of):
    runs = parse_trace(trace_of(feeds(turns=1000)), [2]) * 2
    open_until = collections.defaultdict(list)
    slices = [e for e in json.loads(json.dumps(chrome_trace(runs)))["traceEvents"] if e["ph"] == "X"]
    for event in slices:
        ends = open_until[event["tid"]]
        while ends and ends[-1] <= event["ts"]:
            ends.pop()
        assert not ends or event["ts"] + event["dur"] <= ends[-1] + 1
        ends.append(event["ts"] + event["dur"])
    assert len(slices) == 2 * (1 + len(runs[0].nodes))


def test_an_unreadable_trace_is_an_error():
    with pytest.raises(OpserveError, match="cannot be read"):
        parse_trace(b'[{"name": "a"b"}]', [1])


def run_of(rows, **times):
    nodes = [NodeTime(op.lower(), op, "CPU", 0, us, us) for op, us in times.items()]
    return RunTrace(0, sum(times.values()), rows, nodes)


def test_summaries_sort_classify_and_name_origins():
    runs = [run_of(1, Transpose=10, Conv=60), run_of(4, MemcpyToHost=30)]
    summary = summarize(runs, {"conv": ["conv1", "relu1"]})
    assert [(op["category"], op["share"]) for op in summary["ops"]] == [
        ("compute", 0.6),
        ("copy", 0.3),
        ("layout", 0.1),
    ]
    assert summary["nodes"][0]["original_nodes"] == ["conv1", "relu1"]
    assert (summary["runs"], summary["batch_rows"], summary["run_seconds"]) == (2, 2.5, 1e-4)

"""The OpenVINO engine gives onnxruntime's answers and refusals. No test may import OpenVINO by itself."""

import asyncio
import itertools
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

from opserve.runtime.core.build import Build
from opserve.runtime.core.candidates import RecipeStep, Subject
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.model import Model
from opserve.runtime.core.request import Options
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.engines import openvino_library
from opserve.runtime.engines.opening import new_engine
from opserve.runtime.engines.session import Session, StopSignal
from opserve.runtime.graphs.fitting.doubts import add_doubts
from opserve.runtime.graphs.fitting.lookups import index_bounds
from opserve.runtime.graphs.tuning.attempts import list_candidates, make_build
from opserve.runtime.runtime import RuntimeSettings, Supervisor
from opserve.service.metrics.totals import Totals
from tests import models
from tests.models import assert_close, floats, parse, reference

pytestmark = pytest.mark.skipif(not openvino_library.is_installed(), reason="needs the openvino extra")

TABLE = floats(10, 2)


def build_of(model, folder):
    guarded, path = onnx.ModelProto.FromString(model.SerializeToString()), folder / "openvino.onnx"
    add_doubts(guarded, path)
    onnx.save(guarded, path)
    return Build(str(path), engine="openvino", index_bounds=index_bounds(model.graph))


def engine_of(model, folder, profile=False, threads=1):
    hosting = Hosting(Model(key=1, name="m", version=1), build_of(model, folder))
    return new_engine(hosting, Device(threads=threads), profile)


@pytest.fixture
def left_to_onnxruntime(monkeypatch):
    """The inputs of each run that OpenVINO did not answer."""
    runs, run = [], Session.run
    monkeypatch.setattr(
        Session, "run", lambda self, feeds, *rest: runs.append(feeds) or run(self, feeds, *rest)
    )
    return runs


def on_floats(body, **weights):
    return parse(f"(float[N, M] x) => (float[?, ?] y) {{ {body} }}", **weights)


def on_integers(body, output="int64[?, ?]", **weights):
    return parse(f"(int64[N, M] x) => ({output} y) {{ {body} }}", **weights)


ONE, ZERO = np.array([1]), np.array([0])
# A model, an input that OpenVINO answers, and inputs for which OpenVINO alone would be wrong.
DIFFERENCES = {
    "NaN in an input": (on_floats("y = Relu(x)"), [[1.0, -1.0]], [[[np.nan, 1.0]], [[np.inf, 1.0]], [[]]]),
    "root": (on_floats("r = Sqrt(x) y = Relu(r)"), [[4.0, 0.0]], [[[-1.0, 4.0]]]),
    "logarithm": (on_floats("r = Log(x) y = Relu(r)"), [[4.0, 0.5]], [[[-1.0, 4.0]]]),
    "division": (on_floats("r = Div(x, x) y = Relu(r)"), [[4.0, 2.0]], [[[0.0, 4.0]], [[1e-40, 4.0]]]),
    "a row masked throughout": (
        on_floats(
            "m = Greater(x, zero) s = Where(m, x, low) p = Softmax(s) y = Relu(p)",
            zero=np.float32(0),
            low=np.float32(-np.inf),
        ),
        [[1.0, -1.0]],
        [[[-1.0, -1.0]]],
    ),
    "wide integers": (on_integers("y = Neg(x)"), [[1, -70000]], [[[2**31 + 5, 1]], [[2**24 + 1, 1]]]),
    "integer products": (on_integers("y = Mul(x, x)"), [[3, -7]], [[[46341, 1]], [[65536, 1]]]),
    "an input as index": (
        on_integers("y = Gather(table, x)", "float[?, ?, 2]", table=TABLE),
        [[9, -10]],
        [[[10, 0]], [[-11, 0]], [[2**32, 0]]],
    ),
    "a computed index": (
        on_integers("i = Add(x, one) y = Gather(table, i)", "float[?, ?, 2]", table=TABLE, one=ONE),
        [[8, 0]],
        [[[9, 0]]],
    ),
    "a stored index": (
        on_floats("y = Gather<axis=1>(x, third)", third=np.array([2])),
        [[1.0, 2.0, 3.0]],
        [[[1.0, 2.0]]],
    ),
    "squeeze": (
        on_floats("s = Squeeze(x, one) y = Unsqueeze(s, zero)", one=ONE, zero=ZERO),
        [[1.0], [2.0]],
        [[[1.0, 2.0]]],
    ),
    "data smaller than the kernel": (
        on_floats(
            "u = Unsqueeze(x, one) c = Conv(u, w) y = ReduceSum<keepdims=0>(c, two)",
            w=floats(1, 1, 3),
            one=ONE,
            two=ONE + 1,
        ),
        [[1.0, 2.0, 3.0]],
        [[[1.0, 2.0]]],
    ),
    "shapes that do not fit": (on_floats("y = MatMul(x, x)"), [[2.0]], [[[1.0, 2.0]]]),
}


@pytest.mark.parametrize("case", DIFFERENCES)
def test_answers_and_refusals_are_those_of_onnxruntime(case, tmp_path, left_to_onnxruntime):
    model, ordinary, unusual = DIFFERENCES[case]
    engine = engine_of(model, tmp_path)
    dtype = np.float32 if isinstance(ordinary[0][0], float) else np.int64
    for values in unusual:
        feeds = {"x": np.array(values, dtype)}
        try:
            expected = reference(model, feeds)
        except Exception:
            with pytest.raises(InvalidError, match="the model rejected the inputs"):
                engine.run(feeds)
        else:
            assert_close(engine.run(feeds), expected)
        left_to_onnxruntime.clear()
        feeds = {"x": np.array(ordinary, dtype)}
        assert_close(engine.run(feeds), reference(model, feeds))
        assert not left_to_onnxruntime


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (models.identity("double"), "type DOUBLE"),
        (models.identity("string"), "type STRING"),
        (models.conv_relu(), "type FLOAT16"),
        (on_floats("d = Cast<to=11>(x) y = Cast<to=1>(d)"), "type DOUBLE"),
        (on_floats("i = Cast<to=7>(x) y = Cast<to=1>(i)"), "Cast to integers"),
        (on_integers("y = Equal(x, large)", "bool[?, ?]", large=np.int64(2**32)), "more than 24 bits"),
        (on_integers("y = Tile(table, x)", "float[?, ?]", table=TABLE), "depend on an input's values"),
        (on_floats("y = MatMul(x, table)", table=TABLE), "variable width"),
        (on_floats("y = Acos(x)"), "Acos"),
        (models.divide(), "Div on integers"),
        (models.spin(), "Loop"),
    ],
    ids=itertools.count(),
)
def test_a_model_that_cannot_be_guarded_is_ruled_out(model, reason, tmp_path):
    with pytest.raises(InvalidError, match=reason):
        engine_of(model, tmp_path)


def test_a_spelled_out_layer_normalization_needs_no_guard(tmp_path):
    body = "s = Pow(x, two) v = ReduceMean(s, one) e = Add(v, tiny) r = Sqrt(e) y = Div(x, r)"
    model = on_floats(body, two=np.float32(2), one=ONE, tiny=np.float32(1e-12))
    assert len(onnx.load(build_of(model, tmp_path).path).graph.node) == len(model.graph.node)


def test_requested_outputs_stay_as_they_are_over_thousands_of_runs(tmp_path, left_to_onnxruntime):
    model = models.accumulator()
    engine = engine_of(model, tmp_path, threads=2)
    inputs = [{"x": floats(1, 2, seed=seed), "before": floats(1, 2)} for seed in range(3000)]
    answers = [engine.run(feeds, ["y"]) for feeds in inputs]
    np.testing.assert_array_equal(
        [each["y"] for each in answers], [each["x"] + each["before"] for each in inputs]
    )
    assert answers[0].keys() == {"y"}
    assert_close(engine.run(inputs[0]), reference(model, inputs[0]))
    assert not left_to_onnxruntime


def test_an_input_with_a_default_can_be_given(tmp_path):
    model = parse("(float[N] x, float[1] gain) => (float[N] y) { y = Mul(x, gain) }", gain=np.float32([2]))
    engine, x = engine_of(model, tmp_path), np.float32([1, 2])
    assert engine.run({"x": x})["y"].tolist() == [2, 4]
    assert engine.run({"x": x, "gain": np.float32([3])})["y"].tolist() == [3, 6]


def test_the_precision_and_threads_are_ours(tmp_path):
    compiled = engine_of(models.mlp(), tmp_path).graph.request.get_compiled_model()
    assert compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"
    assert compiled.get_property("INFERENCE_NUM_THREADS") == 1


def test_a_run_can_be_stopped_and_the_next_one_is_right(tmp_path, left_to_onnxruntime):
    model = models.heavy(layers=200)
    engine, stop = engine_of(model, tmp_path), StopSignal()
    (timer := threading.Timer(0.1, stop.set)).start()
    with pytest.raises(InvalidError, match="stopped"):
        engine.run({"x": floats(5000, 4)}, (), stop)
    timer.join()
    feeds = {"x": floats(2, 4)}
    assert_close(engine.run(feeds, (), StopSignal()), reference(model, feeds), 1e-3)
    assert not left_to_onnxruntime


def subject_of(model, folder):
    onnx.save(model, folder / "original.onnx")
    return Subject(Model(key=1, name="m", version=1), Build(str(folder / "original.onnx")), Device())


def test_what_is_offered_follows_the_extra_the_tolerance_and_the_processor(tmp_path, monkeypatch):
    def offered(tolerance):
        offers = list_candidates(subject_of(models.mlp(), tmp_path), tolerance)
        return [each.name for each in offers if "openvino" in each.name]

    has_bfloat16 = re.search(r"(avx512|amx)_bf16", Path("/proc/cpuinfo").read_text())
    assert offered(0) == ["openvino"]
    assert offered(0.02) == ["openvino", "openvino-bf16"][: 2 if has_bfloat16 else 1]
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert offered(0.02) == []


@pytest.mark.parametrize(("kind", "tolerance"), [("openvino", 1e-5), ("openvino-bf16", 0.1)])
def test_a_candidate_answers_like_the_original(kind, tolerance, tmp_path, left_to_onnxruntime):
    """A processor without BF16 runs that build in FP32."""
    subject = subject_of(model := models.mlp(), tmp_path)
    made = make_build(subject, (RecipeStep(kind),), tmp_path)
    engine, feeds = new_engine(Hosting(subject.model, made.build), Device(), False), {"x": floats(5, 4)}
    assert_close(engine.run(feeds), reference(model, feeds), tolerance)
    assert made.build.engine == "openvino" and not left_to_onnxruntime


CHILD = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "subprocess.Popen", "os.fork"):
        attempts.append(event)
        raise PermissionError(event)
    if event == "import" and arguments[0].startswith(("openvino_telemetry", "openvino.tools.ovc.")):
        attempts.append(arguments[0])
        raise ImportError(arguments[0])

attempts = []
import numpy as np
from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.model import Model
from opserve.runtime.engines.opening import new_engine
from opserve.runtime.graphs.plans import measuring, plan
from opserve.runtime.graphs.tuning.kind import all_kinds

all_kinds()
assert "openvino" not in sys.modules
sys.addaudithook(refuse)
build = Build(sys.argv[1], engine="openvino")
engine = new_engine(Hosting(Model(key=1, name="m", version=1), build), Device(), True)
assert engine.run({"x": np.ones((1, 4), np.float32)})["y"].shape == (1, 3)
assert "openvino" in sys.modules and not attempts, attempts
"""


def test_openvino_is_imported_only_for_a_build_and_never_calls_out(tmp_path):
    """The child's audit hook refuses each attempt, so even a failure here makes no connection."""
    subprocess.run([sys.executable, "-c", CHILD, build_of(models.mlp(), tmp_path).path], check=True)


def test_profiles_and_plans_describe_the_build(tmp_path):
    model = parse(
        "(float[N, 256] x) => (float[N, 256] y) "
        "{ [norm] n = LayerNormalization(x, gain) [dense] h = MatMul(n, w) [share] y = Softmax(h) }",
        gain=floats(256),
        w=floats(256, 256) / 16,
    )
    onnx.save(model, tmp_path / "m.onnx")
    feeds = {"x": floats(64, 256)}
    request = [Tensor.of("x", feeds["x"])]

    async def describe(supervisor):
        version, profiler = await supervisor.find("m"), supervisor.profiler
        await supervisor.registry.swap_build(version, "cpu", build_of(model, tmp_path))
        async with asyncio.timeout(60):
            while not (live := profiler.sampled(version, None)).runs:
                answer = await supervisor.executor.infer("m", None, request, (), Options())
                assert_close({"y": answer.outputs[0].array()}, reference(model, feeds))
        plan = await profiler.plan(version)
        assert {name for task in plan["tasks"] for name in task["original_nodes"]} == {
            "norm",
            "dense",
            "share",
        }
        assert plan["tasks"][plan["outputs"][0]["after"][0]]["original_nodes"] == ["share"]
        assert all(task["after"] or task["inputs"] == ["x"] for task in plan["tasks"])
        for profile in (live, await profiler.measure(version, request, 5, None)):
            summary = await profiler.summary(version, profile)
            assert {node["name"] for node in summary["nodes"]} == {task["name"] for task in plan["tasks"]}
            assert {node["provider"] for node in summary["nodes"]} == {"OpenVINO"}
            dense = next(node for node in summary["nodes"] if "dense" in node["original_nodes"])
            assert dense["seconds"] > 0 and 0 < summary["coverage"] < 1.5
        assert summary["runs"] == 5 and dense["output_shapes"] == [[64, 256]]

    async def run():
        settings = RuntimeSettings(store=None, paths=(tmp_path / "m.onnx",), devices=("cpu",))
        async with Supervisor(settings, Totals()) as supervisor:
            await describe(supervisor)

    asyncio.run(run())

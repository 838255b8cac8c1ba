import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.plans import plan as plan_module
from opserve.runtime.graphs.plans.plan import build_plan
from opserve.runtime.graphs.reading.inspection import inspect
from opserve.runtime.profiling.drawing import graph_dot, graph_json, graph_svg
from opserve.runtime.profiling.report import summarize

HEADER = '<ir_version: 10, opset_import: ["": 17]>'
BRANCHES = """g (float[N,4] x, bool flag) => (float[N,4] y) {
    same = Identity(x)
    k = Constant<value = float[4] {1, 2, 3, 4}>()
    a = Mul(same, k)
    b = If(flag) <
        then_branch = yes () => (float[N,4] t) { c = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>()
                                                 d = Identity(a)  e = Sub(d, c)  t = Tanh(e) },
        else_branch = no () => (float[N,4] f) <float[4] w = {4, 3, 2, 1}> { f = Div(a, w) }>
    y = Sigmoid(b)
}"""
RESIDUAL = """g (float[1,16,8,8] x) => (float[1,16,8,8] y) {
    c1 = Conv<pads = [1, 1, 1, 1]>(x, w1)
    r1 = Relu(c1)
    c2 = Conv<pads = [1, 1, 1, 1]>(r1, w2)
    s = Add(c2, r1)
    y = Relu(s)
}"""
BRANCH_FEEDS = {"x": np.ones((2, 4), np.float32), "flag": np.array(True)}
RESIDUAL_FEEDS = {"x": np.ones((1, 16, 8, 8), np.float32)}


def planned(path, device, try_out=True):
    """On the inputs that inspection found the model to take, as when serving."""
    facts = inspect(path, device, try_out)
    return build_plan(Build(str(path)), device, facts.inputs, facts.outputs, facts.trial.warm_up)


def saved(folder, text, names=(), **options):
    model = onnx.parser.parse_model(HEADER + text)
    if text is RESIDUAL:
        kernels = np.random.default_rng(0).random((2, 16, 16, 3, 3), np.float32)
        model.graph.initializer.extend(map(numpy_helper.from_array, kernels, ["w1", "w2"]))
    for node, name in zip(model.graph.node, names, strict=False):
        node.name = name
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def profile(path, feeds, device=Device()):  # noqa: B008
    session = Session(path, device, profile=True)
    session.run(feeds)
    return summarize(session.traces([1]))


def identities(rows):
    return {(row["name"], row["op_type"], row["provider"]) for row in rows}


def test_subgraphs_give_weights_and_tasks_but_no_inputs(tmp_path):
    plan = planned(saved(tmp_path, BRANCHES), Device())
    assert [(each["name"], each["shape"], each["shape_known"]) for each in plan["inputs"]] == [
        ("x", [-1, 4], False),
        ("flag", [], True),
    ]
    assert [each["name"] for each in plan["outputs"]] == ["y"]
    assert plan["weight_bytes"] == 3 * 16
    branches = {task["op_type"]: task["branch"] for task in plan["tasks"]}
    assert (branches["Tanh"], branches["Div"], branches["Sigmoid"]) == ("then_branch", "else_branch", None)
    assert {plan["tasks"][index]["op_type"] for index in plan["tasks"][-1]["after"]} == {"Tanh", "Div"}


@pytest.mark.parametrize("suffix", [".onnx", ".ort"])
@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (BRANCHES, BRANCH_FEEDS),
        (BRANCHES, BRANCH_FEEDS | {"flag": np.array(False)}),
        (RESIDUAL, RESIDUAL_FEEDS),
    ],
    ids=["then", "else", "residual"],
)
def test_unnamed_tasks_bear_the_profilers_names(tmp_path, text, feeds, suffix):
    path = saved(tmp_path, text)
    if suffix == ".ort":
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(path.with_suffix(suffix))
        ort.InferenceSession(path, options)
    plan = planned(path.with_suffix(suffix), Device())
    assert identities(profile(path.with_suffix(suffix), feeds)["nodes"]) <= identities(plan["tasks"])
    assert plan["weight_bytes"] >= 48


def test_fused_tasks_name_their_originals(tmp_path):
    path = saved(tmp_path, RESIDUAL, ["conv1", "relu1", "conv2", "add", "relu2"], save_as_external_data=True)
    plan = planned(path, Device())
    origins = [task["original_nodes"] for task in plan["tasks"] if task["original_nodes"]]
    assert origins[0] == ["conv1", "relu1"]
    assert [name for names in origins[1:] for name in names] == ["conv2", "add", "relu2"]
    assert plan["weight_bytes"] == 2 * 16 * 16 * 9 * 4
    assert plan["shapes_known"] and plan["activation_bytes"] == len(plan["tasks"]) * 16 * 8 * 8 * 4


def test_a_model_with_no_known_inputs_still_has_a_plan(tmp_path):
    text = """g (float[N,1] x, int64[1] i) => (float[N,1] y) {
        a = Identity(x)  b = Gather<axis = 1>(a, i)  y = Exp(b)
    }"""
    plan = planned(saved(tmp_path, text), Device(), try_out=False)
    assert [task["name"] for task in plan["tasks"]] == ["Gather_1", "Exp_2"]
    assert (plan["activation_bytes"], plan["activation_input_shapes"]) == (8, None)


def test_a_provider_that_cannot_save_its_graph(tmp_path, monkeypatch):
    def refusing(build, device, **options):
        if "optimized_path" in options:
            raise InvalidError("Unable to serialize model as it contains compiled nodes")
        return Session.of(build, device, **options)

    monkeypatch.setattr(plan_module, "Session", SimpleNamespace(of=refusing))
    path = saved(tmp_path, RESIDUAL)
    plan, summary = planned(path, Device()), profile(path, RESIDUAL_FEEDS)
    assert identities(plan["tasks"]) == identities(summary["nodes"])
    assert graph_dot(plan, summary).count("->") == len(plan["tasks"]) + 1


@pytest.mark.slow
def test_nodes_that_an_accelerator_leaves_to_the_cpu(tmp_path, monkeypatch):
    plugin = pytest.importorskip("onnxruntime_ep_webgpu")
    driver = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
    if not driver.exists():
        pytest.skip("needs the software Vulkan driver of Debian's chromium-common")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    device = Device("webgpu:0", "WebGpuExecutionProvider", library=plugin.get_library_path())
    path = saved(tmp_path, "g (float[N,4,4] x) => (float[N] y) { a = Relu(x) b = Det(a) y = Exp(b) }")
    plan = planned(path, device)
    feeds = {"x": np.ones((1, 4, 4), np.float32)}
    assert identities(plan["tasks"]) == identities(profile(path, feeds, device)["nodes"])
    providers = {task["op_type"]: task["provider"] for task in plan["tasks"]}
    assert (providers["Det"], providers["MemcpyToHost"]) == ("CPUExecutionProvider", device.provider)


@pytest.mark.slow
def test_real_models():
    from benchmarks import assets

    tokens = np.ones((1, 16), np.int64)
    audio = {"input": np.ones((1, 576), "f"), "state": np.ones((2, 1, 128), "f"), "sr": np.array(16000)}
    for path, feeds in [
        (assets.minilm(), dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], tokens)),
        (assets.resnet18(), {"input": np.ones((1, 3, 224, 224), "f")}),
        (assets.ocr_classifier(), {"x": np.ones((1, 3, 48, 192), "f")}),
        (assets.silero_vad(), audio),
    ]:
        plan = planned(path, Device())
        assert identities(profile(path, feeds)["nodes"]) <= identities(plan["tasks"])
        assert 0.8 < plan["weight_bytes"] / path.stat().st_size < 1


def test_names_are_only_text_in_every_picture(tmp_path):
    name = '"]; n0 -> evil [x="\\N \\ </text><script>alert(1)</script>&amp;\x01\\'
    path = saved(tmp_path, BRANCHES, ["", "", name])
    plan, summary = planned(path, Device()), profile(path, BRANCH_FEEDS)
    picture = ElementTree.fromstring(graph_svg(plan, summary))
    assert {each.tag.partition("}")[2] for each in picture.iter()} == {
        "svg",
        "g",
        "rect",
        "text",
        "title",
        "path",
    }
    assert "<script>alert(1)</script>&amp;" in "".join(picture.itertext())
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz to read the DOT text")
    parsed = json.loads(subprocess.check_output(["dot", "-Tjson"], input=graph_dot(plan, summary).encode()))
    assert len(parsed["objects"]) == len(plan["tasks"]) + 3


@pytest.mark.parametrize("wide", [False, True], ids=["deep", "wide"])
def test_a_large_graph_is_folded_around_its_slow_node(tmp_path, wide):
    nodes = [
        helper.make_node("LeakyRelu", ["t0" if wide else f"t{n}"], [f"t{n + 1}"], f"node{n}", alpha=n / 2000)
        for n in range(1500)
    ]
    nodes.append(helper.make_node("Sum", [f"t{n}" for n in range(1, 1501, 1 if wide else 1499)], ["y"]))
    ends = [[helper.make_tensor_value_info(name, 1, [4])] for name in ("t0", "y")]
    model = helper.make_model(
        helper.make_graph(nodes, "g", *ends), opset_imports=[helper.make_opsetid("", 17)]
    )
    onnx.save(model, tmp_path / "large.onnx")
    plan = planned(tmp_path / "large.onnx", Device())
    slow = {"name": "node700", "op_type": "LeakyRelu", "seconds": 1.0, "share": 0.9}
    summary = {"source": "live", "runs": 1, "run_seconds": 1.1, "nodes": [slow]}
    picture = ElementTree.fromstring(graph_svg(plan, summary))
    assert "node700" in [text.text for text in picture.iterfind(".//{*}text")]
    assert len(picture.findall(".//{*}title")) < 60 and int(picture.get("width")) < 2500
    full = graph_json(plan, summary)
    assert len(full["nodes"]) == 1501 and len({node["color"] for node in full["nodes"]}) == 2
    assert "not yet profiled" in graph_svg(plan, summarize([]))

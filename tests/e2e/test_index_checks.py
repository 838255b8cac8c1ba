"""An index beyond its table is a 400 on an accelerator, as on the CPU. WebGPU stands in for all of them."""

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import assets
from tests import models
from tests.e2e.test_accelerators import SOFTWARE, needs_vulkan
from tests.harness import Server, arrays, error, together

pytestmark = needs_vulkan

TABLE = models.floats(10, 4)
WEIGHTS = {"table": TABLE, "one": np.int64(1), "zero": np.int64(0), "last": np.int64([-1])}


@pytest.fixture(scope="module")
def webgpu():
    with Server("--devices", "webgpu:0", env=SOFTWARE) as server:
        yield server


def parse(text, opset=18, **weights):
    model = models.parse(text, opset, **WEIGHTS | weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def computed(nodes, output="float[A, B] y", opset=18, **weights):
    """`nodes` read the indices `i`, which are the input plus one."""
    return parse(f"(int64[N] x) => ({output}) {{ i = Add(x, one) {nodes} }}", opset, **weights)


def in_a_function():
    """The inner function's axis has a default, which the outer one's unset attribute leaves in force."""
    model = computed("y = local.outer(table, i)")
    model.opset_import.add(domain="local", version=1)
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    model.functions.extend(
        onnx.parser.parse_function(f"{header} {text}")
        for text in (
            "outer<along>(t, k) => (r) { r = local.inner<axis: int = @along>(t, k) }",
            "inner<axis: int = 1>(t, k) => (r) { r = Gather<axis: int = @axis>(t, k) }",
        )
    )
    return model


COLUMN = "c = Unsqueeze(i, last)"
SCATTERED = f"{COLUMN} u = Cast<to = 1>(c)"
NARROW = {"table": TABLE[:, :1].copy()}
# Each model, and the size of its table.
COMPUTED = {
    "Gather": (computed("y = Gather(table, i)"), 10),
    "Gather of INT32": (computed("k = Cast<to = 6>(i) y = Gather<axis = -1>(table, k)"), 4),
    "old Gather": (computed("y = Gather(table, i)", opset=8), 10),
    "GatherElements": (computed(f"{COLUMN} y = GatherElements(table, c)"), 10),
    "GatherND": (computed(f"{COLUMN} p = Concat<axis = 1>(c, c) y = GatherND(table, p)", "float[N] y"), 4),
    "ScatterElements": (computed(f"{SCATTERED} y = ScatterElements(table, c, u)", **NARROW), 10),
    "ScatterND": (computed(f"{SCATTERED} y = ScatterND(table, c, u)", **NARROW), 10),
    "function": (in_a_function(), 4),
    "If": (
        computed(
            f"""s = Size(x) go = Greater(s, zero) {COLUMN} y = If(go) <
                then_branch = a () => (float[A, B] t) {{ t = GatherND(table, c) }},
                else_branch = b () => (float[A, B] e) {{ e = Identity(table) }}>"""
        ),
        10,
    ),
    "Loop": (
        computed(
            """go = Constant<value = bool {1}>() y = Loop(one, go) <
                body = step (int64 turn, bool on) => (bool still, float[N, 4] row) {
                    still = Identity(on) k = Add(i, turn) row = Gather(table, k) }>""",
            "float[T, N, 4] y",
        ),
        10,
    ),
}
QUICK = ("Gather", "function", "Loop")


def check(server, name, model, good, bad):
    """The CPU, called directly, decides what each request should get."""
    server.upload(name, model)
    messages = []
    for inputs in bad:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            models.reference(model, inputs)
        messages.append(error(server.call(name, inputs), 400))
    for inputs in good:
        models.assert_close(server.infer(name, inputs), models.reference(model, inputs), 1e-4)
    return messages


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in COMPUTED]
)
def test_a_computed_index_is_checked(webgpu, name, case):
    model, size = COMPUTED[case]
    good = [{"x": np.int64(indices) - 1} for indices in ([0, size - 1], [-size, 2])]
    bad = [{"x": np.int64(indices) - 1} for indices in ([0, size], [-size - 1, 0], [2**31 - 1, 1])]
    for message in check(webgpu, name, model, good, bad):
        assert "got an index beyond its table" in message
    assert [each["name"] for each in webgpu.json(f"/v2/models/{name}")["outputs"]] == ["y"]


def test_only_the_request_with_the_wrong_index_fails(webgpu, name):
    webgpu.upload(name, COMPUTED["Gather"][0])
    webgpu.batching(name, max_queue_delay_ms=200)
    indices = [1, 2, 9, 3, 2**32, 4]
    replies = together(lambda index: webgpu.call(name, {"x": np.int64([index])}), indices)
    for index, reply in zip(indices, replies, strict=True):
        if index < 9:
            np.testing.assert_array_equal(arrays(reply)["y"], TABLE[[index + 1]])
        else:
            assert "table of 10 rows" in error(reply, 400)
    assert webgpu.infer(name, {"x": np.int64([])})["y"].shape == (0, 4)


def test_the_table_may_be_an_input(webgpu, name):
    model = parse("(float[N, L] x, int64[K] i) => (float[N, K] y, float[N] z) { y = Gather<axis = 1>(x, i) "
                  "z = Gather<axis = 1>(x, one) }")  # fmt: skip

    def inputs(length, index):
        return {"x": models.floats(2, length), "i": np.int64([index])}

    check(webgpu, name, model, [inputs(2, 1), inputs(5, -5)], [inputs(5, 5), inputs(1, 0)])


def encoder(positions):
    text = f"""(int64[N, L] ids) => (float[N, L, 4] y) {{
        shape = Shape(ids) length = Gather(shape, one) {positions}
        words = Gather(vocabulary, ids) places = Gather(table, p) y = Add(words, places) }}"""
    return parse(
        text, vocabulary=models.floats(20, 4, seed=1), stored=np.arange(10)[None], second=np.int64([1])
    )


ENCODERS = {
    "counted": (encoder("p = Range(zero, length, one)"), 10),
    "summed": (
        encoder("r = Greater(ids, one) m = Cast<to = 7>(r) s = CumSum(m, one) t = Mul(s, m) p = Add(t, one)"),
        8,
    ),
    "stored": (
        encoder("end = Unsqueeze(length, last) at = Sub(second, second) p = Slice(stored, at, end, second)"),
        10,
    ),
    "fused": (
        parse(
            """(int32[N, L] ids) => (float[N, L, 4] y) {
                y, mask = com.microsoft.EmbedLayerNormalization(
                    ids, "", vocabulary, table, "", scale, scale) }""",
            vocabulary=models.floats(20, 4, seed=1),
            scale=np.ones(4, np.float32),
        ),
        10,
    ),
}  # fmt: skip


@pytest.mark.parametrize("on", ["accelerator", "cpu"])
@pytest.mark.parametrize("case", ENCODERS)
def test_a_text_that_is_too_long_is_told_the_limit(webgpu, server, name, case, on):
    model, limit = ENCODERS[case]

    def text(length, token=5):
        return {"ids": np.full((1, length), token, np.int32 if case == "fused" else np.int64)}

    serving = webgpu if on == "accelerator" else server
    long, unknown = check(serving, name, model, [text(limit)], [text(limit + 3), text(2, token=20)])
    assert f"'ids' has a length of {limit + 3}, but the model takes at most {limit} positions" in long
    assert "at most" not in unknown


@pytest.mark.slow
def test_the_images_of_regions_are_checked(webgpu, name):
    weights = {"images": models.floats(2, 1, 4, 4), "regions": np.float32([[0, 0, 3, 3]])}
    model = computed("y = RoiAlign(images, regions, i)", "float[N, 1, 1, 1] y", **weights)
    check(webgpu, name, model, [{"x": np.int64([0])}], [{"x": np.int64([1])}, {"x": np.int64([-2])}])


def test_sizes_are_checked_on_the_host_and_add_no_copy(webgpu, name):
    """A copy between the host and the device would rule out CUDA graphs."""
    webgpu.upload(name, parse("(float[N, L] x) => (float[N] y) { t = Tanh(x) y = Gather<axis = 1>(t, one) }"))
    assert "beyond its table" in error(webgpu.call(name, {"x": models.floats(2, 1)}), 400)
    tasks = webgpu.json(f"/v2/models/{name}/plan")["tasks"]
    assert (
        "Div" in (ops := {task["op_type"] for task in tasks}) and not {"MemcpyToHost", "MemcpyFromHost"} & ops
    )


@pytest.mark.slow
def test_rotary_positions_are_checked(webgpu, name):
    model = parse(
        "(float[1, L, 8] x, int64[K] p) => (float[1, L, 8] y) "
        "{ y = com.microsoft.RotaryEmbedding(x, p, table, table) }"
    )
    good, bad = ({"x": models.floats(1, 3, 8), "p": np.int64([first])} for first in (7, 8))
    check(webgpu, name, model, [good], [bad])


@pytest.mark.slow
def test_a_compiled_model_is_checked(webgpu, name, tmp_path):
    model, options = COMPUTED["Gather"][0], onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    webgpu.upload(name, tmp_path / "model.ort")
    assert "beyond its table" in error(webgpu.call(name, {"x": np.int64([9])}), 400)
    np.testing.assert_array_equal(webgpu.infer(name, {"x": np.int64([8])})["y"], TABLE[[9]])


@pytest.mark.slow
def test_each_kind_of_device_gets_its_own_copy():
    with Server("--devices", "cpu,webgpu:0", env=SOFTWARE) as server:
        server.upload("lookup", COMPUTED["Gather"][0])
        for device in ("cpu", "webgpu:0"):
            step = {"model": "lookup", "inputs": {"x": "x"}, "outputs": {"y": "y"}, "device": device}
            assert (
                server.put("/v2/pipelines/one", json={"steps": [step], "outputs": ["y"]}).status_code == 200
            )
            assert server.infer("one", {"x": np.int64([8])})["y"].tolist() == TABLE[[9]].tolist()
            error(server.call("one", {"x": np.int64([9])}), 400)
        tasks = server.json("/v2/models/lookup/plan?device=cpu")["tasks"]
        assert [task["op_type"] for task in tasks] == ["Add", "Gather"]


@pytest.mark.slow
@pytest.mark.parametrize("on", ["accelerator", "cpu"])
def test_minilm_names_its_limit(webgpu, server, name, on):
    serving = webgpu if on == "accelerator" else server
    serving.upload(name, assets.minilm())
    message = error(serving.call(name, models.sentence(600, 0)), 400)
    assert "'input_ids' has a length of 600, but the model takes at most 512 positions" in message

"""The benchmark's models, by name. Generated ones are seeded, so every run serves the same weights."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

from benchmarks import assets, hub_models

FIELDS = [f"field{index}" for index in range(32)]


def generated(graph: str, dtype: type = np.float32, **weight_shapes: tuple[int, ...]) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> model {graph}')
    random = np.random.default_rng(0)
    for name, shape in weight_shapes.items():
        weight = random.normal(scale=0.05, size=shape).astype(dtype)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    content = model.SerializeToString()
    return assets.cached(
        f"{hashlib.sha256(content).hexdigest()[:16]}.onnx", lambda to: to.write_bytes(content)
    )


MODELS: dict[str, Callable[[], Path]] = {
    "minilm": assets.minilm,
    "reranker": assets.reranker,
    "resnet18": assets.resnet18,
    "resnet50": hub_models.resnet50,
    **{name: partial(hub_models.exported, *source) for name, source in hub_models.UNSEEN.items()},
    "mlp": partial(
        generated,
        """(float[N,30] x) => (float[N,2] y) {
            a = Gemm(x, w1, b1)  b = Relu(a)  c = Gemm(b, w2, b2)  d = Relu(c)  e = Gemm(d, w3, b3)
            y = Softmax(e)
        }""",
        w1=(30, 256),
        b1=(256,),
        w2=(256, 256),
        b2=(256,),
        w3=(256, 2),
        b3=(2,),
    ),
    "conv": partial(
        generated,
        "(float16[N,64,32,32] x) => (float16[N,64,32,32] y) { a = Conv<pads=[1,1,1,1]>(x, w)  y = Relu(a) }",
        np.float16,
        w=(64, 64, 3, 3),
    ),
    "strings": partial(generated, "(string[N,16] x) => (string[N,16] y) { y = StringConcat(x, x) }"),
    "int64": partial(generated, "(int64[N,512] x) => (int64[N,512] y) { y = Add(x, x) }"),
    "fp16": partial(generated, "(float16[N,1024] x) => (float16[N,1024] y) { y = Relu(x) }"),
    "fields": partial(
        generated,
        f"""({", ".join(f"float[N,1] {name}" for name in FIELDS)}) => (float[N,2] y) {{
            a = Concat<axis=1>({", ".join(FIELDS)})  y = MatMul(a, w)
        }}""",
        w=(len(FIELDS), 2),
    ),
    "widen": partial(generated, "(float[N,4] x) => (float[N,250000] y) { y = MatMul(x, w) }", w=(4, 250_000)),
    "peak": partial(
        generated,
        "(float[N,L] x) => (float[N,1] y) { axes = Constant<value_ints=[1]>()  y = ReduceMax(x, axes) }",
    ),
    "scale": partial(generated, "(float[N,30] x) => (float[N,30] y) { y = Mul(x, w) }", w=(30,)),
    "recurrent": partial(
        generated,
        """(float[N,30] x, float[N,128] state) => (float[N,2] y, float[N,128] next) {
            a = MatMul(x, w1)  b = MatMul(state, w2)  c = Add(a, b)  next = Tanh(c)  y = MatMul(next, w3)
        }""",
        w1=(30, 128),
        w2=(128, 128),
        w3=(128, 2),
    ),
    "identity": partial(generated, "(float[N,C,H,W] x) => (float[N,C,H,W] y) { y = Identity(x) }"),
    "to-nhwc": partial(
        generated, "(float[N,C,H,W] x) => (float[N,H,W,C] y) { y = Transpose<perm=[0,2,3,1]>(x) }"
    ),
}

"""`adapt` with a `datatype` wider than the model's: a value that does not fit is refused, never wrapped."""

import numpy as np
import pytest

from tests.harness import arrays, error, together
from tests.models import parse


def serve(server, name, element, *adaptations):
    """A model that gives back, as FP64, the values that reach it."""
    server.upload(name, parse(f"({element}[N, C] x) => (double[N, C] y) {{ y = Cast<to=11>(x) }}"))
    for steps in adaptations:
        reply = adapt(server, name, steps)
        assert reply.status_code == 200, reply.text


def adapt(server, name, steps):
    return server.post(f"/v2/models/{name}/adapt", json={"inputs": {"x": steps}})


def test_only_the_caller_whose_value_does_not_fit_is_refused_and_the_others_merge(server, name):
    serve(server, name, "uint8", {"datatype": "FP32"})
    assert server.batching(name, max_queue_delay_ms=200)["merging"]
    sent = [0, 255, 256, 7, -1, 1.5, 100, 31]
    replies = together(lambda value: server.call(name, {"x": np.float32([[1, value]])}), sent)
    for value, reply in zip(sent, replies, strict=True):
        if value in range(256):
            assert arrays(reply)["y"].tolist() == [[1, value]]
        else:
            assert f"input 'x' is UINT8 and cannot hold {value}" in error(reply, 400)


def test_the_check_follows_layouts_and_earlier_adaptations(server, name):
    turned = {"datatype": "INT64", "layout": "CN", "model_layout": "NC"}
    serve(server, name, "int8", {"datatype": "INT16"}, turned)
    assert server.infer(name, {"x": np.int64([[-128], [127]])})["y"].tolist() == [[-128, 127]]
    assert "INT8 and cannot hold 128" in error(server.call(name, {"x": np.int64([[0], [128]])}), 400)
    assert "INT16 and cannot hold 65536" in error(server.call(name, {"x": np.int64([[65536]])}), 400)


def test_a_formula_cannot_feed_an_earlier_conversion_to_integers(server, name):
    serve(server, name, "uint8", {"datatype": "FP32"})
    assert "the model takes UINT8" in error(adapt(server, name, {"scale": 1000}), 400)


@pytest.mark.parametrize("element", ["float", "float16"])
def test_a_formula_takes_values_beyond_the_models_datatype(server, name, element):
    serve(server, name, element, {"datatype": "FP64", "scale": 2.0**-200})
    assert server.infer(name, {"x": np.float64([[2.0**201]])})["y"].tolist() == [[2]]


def test_a_models_own_cast_is_left_alone(server, name):
    server.upload(name, parse("(float[N] x) => (int32[N] y) { y = Cast<to=6>(x) }"))
    assert server.infer(name, {"x": np.float32([1.5])})["y"].tolist() == [1]


def test_the_generated_example_fits(server, name):
    serve(server, name, "uint8", {"datatype": "FP32"})
    example = server.json(f"/v2/models/{name}/example")
    reply = server.post(f"/v2/models/{name}/infer", json={"inputs": example["inputs"]})
    assert arrays(reply)["y"].ravel().tolist() == np.ravel(example["inputs"][0]["data"]).tolist()

"""Valid bodies with one value replaced. They get past the checks at which generated bodies stop."""

import json

import numpy as np
import pytest

from tests import models
from tests.harness import Server, request

pytestmark = pytest.mark.slow

ODD_VALUES = [None, True, -1, 0, 1.5, 2**31, 2**63, 10**30, 1e308, "", "x", "\0", "NCHW", [], [[]], [0], {}]
IMAGE = {"x": np.ones((1, 2, 1, 1), np.float32)}
LAYOUT = {"layout": "NHWC", "model_layout": "NCHW"}
STEP = {"model": "image", "version": 1, "inputs": {"x": "a"}, "outputs": {"y": "b"}, "device": "cpu"}
SEQUENCE = {"sequence_id": 1, "sequence_start": True, "sequence_end": False}
STATE = {"input": "before", "output": "after", "initial": {"shape": [1, 2], "data": [1, 2]}}
BODIES = {
    "POST models/image/infer": {
        "id": "a",
        "inputs": [request(IMAGE)["inputs"][0] | {"parameters": LAYOUT | {"channels": 1, "other": 1}}],
        "outputs": [{"name": "y", "parameters": LAYOUT | {"classification": 1, "binary_data": False}}],
        "parameters": {"priority": 1, "timeout": 10**7, "device": "cpu"},
    },
    "POST reformat": request(
        IMAGE,
        parameters={
            "from": "NCHW",
            "to": "NHWC",
            "channels": 2,
            "bits": None,
            "zero_point": None,
            "align": None,
        },
    ),
    "PATCH models/image/batching": {"max_batch_size": 4, "max_queue_delay_ms": 0, "mode": "auto"},
    "PUT models/image/example": request(IMAGE),
    "PUT models/sum/state": {"state": [STATE], "idle_seconds": 60},
    "POST models/sum/infer": request({"x": np.ones((1, 2), np.float32)}, parameters=SEQUENCE),
    "PUT pipelines/line": {"steps": [STEP], "outputs": ["b"]},
    "POST models/image/adapt?name=adapted": {"inputs": {"x": LAYOUT | {"datatype": "UINT8", "mean": [1, 2]}}},
}


def near_misses(value):
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: other} for other in near_misses(value[key]))
    elif isinstance(value, list) and value:
        yield from ([other, *value[1:]] for other in near_misses(value[0]))


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        running.upload("image", models.identity(shape="[N, C, H, W]"))
        running.upload("sum", models.accumulator())
        running.put("/v2/models/sum/state", json={"state": [STATE]}).raise_for_status()
        yield running


@pytest.mark.parametrize("route", BODIES)
def test_no_near_miss_is_a_500(server, route):
    method, path = route.split()

    def send(body):
        return server.http.request(method, f"/v2/{path}", content=json.dumps(body), timeout=30)

    replies = [(body, send(body)) for body in near_misses(BODIES[route])]
    assert [(body, reply.text) for body, reply in replies if reply.status_code == 500] == []
    assert (reply := send(BODIES[route])).status_code == 200, reply.text

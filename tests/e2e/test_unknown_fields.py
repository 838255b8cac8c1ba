"""Routes that change something refuse what they would ignore. The routes are taken from the app itself."""

import gzip
import json

import numpy as np
import pytest
from fastapi.routing import iter_route_contexts

from opserve.service.http.app import supervisor_app
from tests import models
from tests.harness import error, request

MODEL = "unknown_fields"
X = {"x": models.floats(2, 4)}
# Inference changes nothing, and Triton defines the repository's routes.
INFERENCE = ("/infer", "/v2/reformat", ":predict", "/embeddings", "/rerank")
LENIENT = (*INFERENCE, "/v2/repository/index", "/load", "/unload")

APP = supervisor_app(None, None, None)
CHANGING = [
    (method, route)
    for route in iter_route_contexts(APP.routes)
    for method in route.methods - {"GET", "HEAD"}
    if not route.path.endswith(LENIENT)
]
each_route = pytest.mark.parametrize(
    ("method", "route"), CHANGING, ids=[f"{method} {route.path}" for method, route in CHANGING]
)


@pytest.fixture(scope="module")
def served(server):
    server.upload(MODEL, models.mlp())
    yield server
    assert server.json(f"/v2/models/{MODEL}")["versions"] == ["1"]


def path_of(route):
    return route.path.format(name=MODEL, version=1, sequence_id=1)


def with_a_stray_field(schema, value):
    """A body for each object in the schema whose fields are fixed, with an unknown one in that object."""
    if "$ref" in schema:
        schema = APP.openapi()["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", ()):
        yield from with_a_stray_field(option, value)
    if "properties" in schema:
        yield {"stray": value}
        for name, inner in schema["properties"].items():
            yield from ({name: each} for each in with_a_stray_field(inner, value))
    if isinstance(inner := schema.get("additionalProperties"), dict):
        yield from ({"x": each} for each in with_a_stray_field(inner, value))
    if isinstance(inner := schema.get("items"), dict):
        yield from ([each] for each in with_a_stray_field(inner, value))


def test_the_walk_finds_routes_and_nested_objects():
    found = {(method, route.path) for method, route in CHANGING}
    assert {("DELETE", "/v2/pipelines/{name}"), ("PUT", "/v2/models/{name}/versions/{version}")} <= found
    assert {"requests": [{"inputs": [{"stray": 1}]}]} in with_a_stray_field({"$ref": "/Calibration"}, 1)


@each_route
def test_an_unknown_query_is_named(served, method, route):
    content = models.mlp().SerializeToString() if method == "PUT" else b""
    for query in ("stray=1", "stray"):
        reply = served.http.request(method, f"{path_of(route)}?{query}", content=content)
        assert "unknown query parameter 'stray'" in error(reply, 400)


@each_route
def test_an_unknown_field_is_named_at_every_depth(served, method, route):
    no_body = {"content": {"application/json": {"schema": {"properties": {}}}}}
    content = route.openapi_extra.get("requestBody", no_body)["content"]
    if "application/json" not in content:
        # The route takes a file, which JSON is not.
        assert served.http.request(method, path_of(route), json={"stray": 1}).is_client_error
        return
    schema = content["application/json"]["schema"]
    bodies = [body for value in (1, None) for body in with_a_stray_field(schema, value)]
    assert bodies
    for body in bodies:
        reply = served.http.request(method, path_of(route), json=body)
        assert "unknown field 'stray'" in error(reply, 400), body


def test_the_error_says_where_and_what_is_known(served):
    path = f"/v2/models/{MODEL}"
    body = request(X)
    body["inputs"][0]["shpae"] = [2, 4]
    assert "'shpae' in inputs[0]; the known ones are name, datatype, shape" in error(
        served.put(f"{path}/example", json=body), 400
    )
    assert "the known ones are runs, " in error(served.post(f"{path}/profile?run=5"), 400)
    assert "'runs' is given more than once" in error(served.post(f"{path}/profile?runs=1&runs=2"), 400)
    odd = "a` - at `$.b"
    assert "unknown field" in error(served.patch(f"{path}/batching", json={odd: 1}), 400)
    link = {"input": "x", "output": "y", "initial": {"data": [0] * 4, "shapes": [1, 4]}}
    assert "'shapes'" in error(served.put(f"{path}/state", json={"state": [link]}), 400)


@pytest.mark.parametrize("form", ["gzip", "utf-16", "binary", "large"])
def test_an_example_is_checked_in_every_form(served, form):
    def put(**more):
        inputs = {"x": models.floats(20_000 if form == "large" else 2, 4)}
        inputs["x"][0, 0] = np.nan
        body, tail, headers = request(inputs, **more), b"", {}
        if form == "binary":
            tail = inputs["x"].tobytes()
            body["inputs"][0] |= {"data": None, "parameters": {"binary_data_size": len(tail)}}
            headers["Inference-Header-Content-Length"] = str(len(json.dumps(body)))
        content = json.dumps(body).encode("utf-16" if form == "utf-16" else "utf-8") + tail
        if form == "gzip":
            content, headers = gzip.compress(content), {"Content-Encoding": "gzip"}
        return served.post(f"/v2/models/{MODEL}/profile?runs=1", content=content, headers=headers)

    assert "'stray'" in error(put(stray=1), 400)
    assert put(id="a", model_name=MODEL, parameters={"own": 1}).json()["runs"] == 1


def test_tritons_routes_take_what_its_clients_add(served):
    body = request(X, model_name=MODEL, stray=1)
    assert served.post(f"/v2/models/{MODEL}/infer?trace=1", json=body).status_code == 200
    assert served.post("/v2/repository/index?trace=1", json={"stray": 1}).status_code == 200
    assert served.post("/v2/repository/models/absent/unload?trace=1", json={"stray": 1}).status_code != 400


def test_read_only_batching_fields_may_only_be_sent_back(server, name):
    server.upload(name, models.mlp())
    path, saved = f"/v2/models/{name}/batching", server.batching(name)
    for field, other in {"padding": True, "merging": False, "reason": "mine", "fixed_batch_size": 3}.items():
        for body in ({field: other}, {field: saved[field]}, saved | {field: other, "max_batch_size": 2}):
            assert f"'{field}' is read-only" in error(server.patch(path, json=body), 400)
    assert server.batching(name) == server.batching(name, **saved) == saved
    assert not server.batching(name, **saved | {"mode": "off"})["merging"]
    assert server.batching(name, **saved) == saved

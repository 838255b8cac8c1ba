"""`:predict` with rows and records."""

import gzip
import json

import numpy as np
import pytest

from tests import models
from tests.harness import error, together

PEOPLE = """(float[N,1] age, int8[N,1] visits, string[N,1] city, bool[N] member)
    => (float[N,1] total, string[N,1] place, bool[N] guest) {
    count = Cast<to=1>(visits)
    total = Add(age, count)
    place = Identity(city)
    guest = Not(member)
}"""
RECORD = {"age": 31.5, "visits": 2, "city": "Oslo", "member": True}
PREDICTION = {"total": [33.5], "place": ["Oslo"], "guest": False}


@pytest.fixture(scope="module", autouse=True)
def uploaded(server):
    server.upload("people", models.parse(PEOPLE))
    server.upload("rows", models.identity())


def call(server, name, instances, query=""):
    return server.post(f"/v1/models/{name}:predict{query}", content=json.dumps({"instances": instances}))


def predict(server, name, instances, query=""):
    reply = call(server, name, instances, query)
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


def test_records_in_any_order_and_spelling(server):
    text = 'null, "NaN" ],[ 日本 \\'
    other = {"member": 0, "city": text, "visits": 3.0, "age": 4}
    expected = [PREDICTION, {"total": [7], "place": [text], "guest": True}]
    assert predict(server, "people", [RECORD, other]) == expected
    assert predict(server, "people", [RECORD | {"age": [31.5], "city": ["Oslo"]}]) == [PREDICTION]
    body = json.dumps({"signature_name": "", "instances": [RECORD, other]}, indent=2, ensure_ascii=False)
    for content, headers in [
        (body.encode("utf-8-sig"), {}),
        (body.encode("utf-16"), {}),
        (gzip.compress(body.encode()), {"content-encoding": "gzip"}),
        (iter([body.encode()]), {}),
    ]:
        reply = server.post("/v1/models/people/versions/1:predict", content=content, headers=headers)
        assert reply.json() == {"predictions": expected}


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_null_is_a_missing_float(server, missing):
    first, second = predict(server, "people", [RECORD | {"age": missing}, RECORD])
    assert np.isnan(first["total"][0]) and second == PREDICTION


@pytest.mark.parametrize("place", [0, 1, 6, 10])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (RECORD | {"Age": 1}, "unknown column 'Age'"),
        ({"age": 1, "visits": 2, "member": True}, "lacks the column 'city'"),
        (RECORD | {"visits": 2.5}, "'visits' is INT8 and cannot hold 2.5"),
        (RECORD | {"visits": 128}, "cannot hold 128"),
        (RECORD | {"visits": None}, "cannot hold null"),
        (RECORD | {"age": 1e39}, "'age' is FP32 and cannot hold"),
        (RECORD | {"age": "old"}, "'age' is FP32"),
        (RECORD | {"city": 1234}, "'city' is BYTES"),
        (RECORD | {"city": None}, "'city' is BYTES"),
    ],
)
def test_a_wrong_record_is_named(server, wrong, message, place):
    records = [RECORD] * 11
    records[place] = wrong
    refusal = error(call(server, "people", records), 400)
    assert message in refusal and refusal.replace(":", " ").startswith(f"instance {place} ")


@pytest.mark.parametrize(
    ("model", "instances", "message"),
    [
        ("people", [], "at least one instance"),
        ("people", RECORD, "must be a list"),
        ("people", [RECORD, [1]], "instance 1 is not a record"),
        ("people", [[31.5, 2, "Oslo", True]], "'age', 'visits', 'city', 'member'"),
        ("rows", [[1, 2], [1, 2], [3]], "instance 2: input 'x' must have the same shape"),
        ("rows", [[[1]]], "has shape [1, 1, 1]"),
        ("rows", ["a text"], "takes no text"),
        ("rows", [{"b64": "AAAA"}], "PATCH /v2/models/rows/task"),
    ],
)
def test_a_wrong_form_is_explained(server, model, instances, message):
    assert message in error(call(server, model, instances), 400)


def test_rows(server, name):
    assert predict(server, "rows", [[1, 2.5], [3, 4]]) == [[1, 2.5], [3, 4]]
    assert predict(server, "rows", [{"x": [1, 2]}]) == [[1, 2]]
    assert predict(server, "rows", [1, 2]) == [[1], [2]]
    server.upload(name, models.identity("string", "[N]"))
    assert predict(server, name, ["a, b", "[c]"]) == ["a, b", "[c]"]
    server.upload(name, models.identity("int64", "[N]"))
    assert predict(server, name, [2**63 - 1]) == [2**63 - 1]


def test_an_input_with_a_default_may_be_left_out_of_all_records(server, name):
    graph = "(float[N] x, float[M] step) => (float[N] y) { y = Add(x, step) }"
    server.upload(name, models.parse(graph, step=np.float32([1])))
    assert predict(server, name, [{"x": 1}, {"x": 2}]) == predict(server, name, [1, 2]) == [2, 3]
    assert predict(server, name, [{"x": 1, "step": 5}]) == [6]
    for records in ([{"x": 1}, {"x": 1, "step": 5}], [{"x": 1, "step": 5}, {"x": 1}]):
        assert "lacks the column 'step'" in error(call(server, name, records), 400)


def test_each_instance_gets_its_own_row_of_each_output(server, name):
    graph = (
        "(float[N,2,2] x) => (float[N,2,2] y, float[2,N,2] z) { y = Neg(x) z = Transpose<perm=[1,0,2]>(x) }"
    )
    server.upload(name, models.parse(graph))
    x = np.arange(8).reshape(2, 2, 2)
    assert predict(server, name, x.tolist()) == [{"y": (-row).tolist(), "z": row.tolist()} for row in x]
    server.upload(name, models.parse("(float[N,2] x) => (float y) { y = ReduceSum<keepdims=0>(x) }"))
    assert predict(server, name, [[1, 2]]) == [3]
    assert "no row for each of the 2 instances" in error(call(server, name, [[1, 2], [3, 4]]), 400)


def test_top_k_of_a_plain_model_keeps_its_scores(server, name):
    expected = [[{"label": "1", "score": 7}, {"label": "2", "score": 3}]]
    assert predict(server, "rows", [[1, 7, 3]], "?top_k=2") == expected
    assert "top_k" in error(call(server, "rows", [[1]], "?top_k=0"), 400)
    server.upload(name, models.identity(shape="[N,3]"))
    assert server.post(f"/v2/models/{name}/adapt", json={"outputs": {"y": {"top_k": 2}}}).is_success
    assert predict(server, name, [[1, 7, 3]], "?top_k=9") == expected


def test_100_000_records(server):
    records = [{"age": n, "visits": n % 100, "city": f"c{n}", "member": n % 2} for n in range(100_000)]
    expected = [{"total": [n + n % 100], "place": [f"c{n}"], "guest": not n % 2} for n in range(100_000)]
    assert predict(server, "people", records) == expected


def test_a_wrong_request_fails_alone_and_is_counted(server, name):
    server.upload(name, models.parse(PEOPLE))
    replies = together(lambda n: call(server, name, [RECORD | {"visits": n}]), range(120, 136))
    totals = [each.json()["predictions"][0]["total"] for each in replies[:8]]
    assert totals == [[31.5 + n] for n in range(120, 128)]
    assert {each.status_code for each in replies[8:]} == {400}
    counts = server.json(f"/v2/models/{name}/stats")["model_stats"][0]["inference_stats"]
    assert (counts["success"]["count"], counts["fail"]["count"]) == (8, 8)


def test_readiness(server):
    assert server.json("/v1/models/people").items() >= {"name": "people", "ready": True}.items()
    assert server.get("/v1/models/absent").status_code == call(server, "absent", [1]).status_code == 404

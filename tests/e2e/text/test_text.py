"""Embeddings, reranking and task settings, on tiny generated folders."""

import base64
import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.e2e.text import folders
from tests.e2e.text.folders import LIMIT, POOLINGS, WIDTH, embeddings, steps, text
from tests.harness import Server, error, eventually, together
from tests.models import assert_close, reference

POOLING = "1_Pooling/config.json"
STATED = {POOLING: {"pooling_mode_cls_token": True}, "modules.json": steps("Pooling", "Normalize")}
TEXTS = [text(words, seed) for seed, words in enumerate((5, 1, 20, 5, 0, 12))]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    folders.write(root / "stated", files=STATED)
    folders.write(root / "unstated")
    folders.write(
        root / "ranker", folders.headed("logits", 1), architectures=["BertForSequenceClassification"]
    )
    (root / "stated/onnx/model_quantized.onnx").write_bytes(b"never read")
    return root


@pytest.fixture(scope="module")
def served(root):
    with Server(*sorted(root.iterdir()), "--http-workers", "2") as server:
        yield server


def call(server, model, texts, **more):
    # Each call has a new connection, so that calls reach both HTTP processes.
    headers = {"connection": "close"} if more.pop("anew", False) else {}
    return server.post("/v1/embeddings", json={"model": model, "input": texts, **more}, headers=headers)


def embed(server, model, texts, **more):
    reply = call(server, model, texts, **more)
    assert reply.status_code == 200, reply.text
    return np.array([each["embedding"] for each in reply.json()["data"]])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def change(server, model, **fields):
    reply = server.patch(f"/v2/models/{model}/task", json=fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def upload(server, name, folder):
    archive = shutil.make_archive(folder.with_name("archive"), "zip", folder.parent, folder.name)
    server.upload(name, folder.with_name(archive.rpartition("/")[2]))


def test_a_folder_is_one_model_that_embeds_as_its_files_say(served):
    assert {"stated", "unstated", "ranker"} <= {each["id"] for each in served.json("/v1/models")["data"]}
    close(embed(served, "stated", TEXTS), embeddings(TEXTS, "cls"))
    task = served.json("/v2/models/stated/task")
    assert (task["kind"], task["pooling"], task["max_tokens"]) == ("embedding", "cls", LIMIT)
    assert (task["sources"]["pooling"], task["sources"]["max_tokens"]) == (POOLING, "tokenizer_config.json")
    assert change(served, "stated", **task) == task

    reply = call(served, "stated", TEXTS[0], encoding_format="base64", dimensions=3).json()
    cut = embeddings(TEXTS[:1], "cls")[0, :3]
    close(np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), "<f4"), cut / np.linalg.norm(cut))
    assert reply["usage"] == {"prompt_tokens": 7, "total_tokens": 7}
    body = gzip.compress(json.dumps({"model": "stated", "input": TEXTS[0]}).encode("utf-8-sig"))
    reply = served.post("/v1/embeddings", content=body, headers={"content-encoding": "gzip"})
    close([reply.json()["data"][0]["embedding"]], embeddings(TEXTS[:1], "cls"))


def test_the_tensor_routes_show_no_pooling_and_padding_is_still_proved(served):
    assert [each["name"] for each in served.json("/v2/models/stated")["outputs"]] == ["last_hidden_state"]
    ids = np.array([[2, 9, 8, 3, 0]])
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    assert_close(served.infer("stated", inputs), reference(folders.encoder(), inputs))
    assert served.batching("stated")["trimming"]


def test_many_texts_keep_their_order_and_are_counted_as_one_request(served):
    texts = [text(seed % 22, seed) for seed in range(2000)]
    before = served.json("/v2/models/stated/stats")["model_stats"][0]
    close(embed(served, "stated", texts), embeddings(texts, "cls"))
    after = served.json("/v2/models/stated/stats")["model_stats"][0]
    assert after["inference_count"] - before["inference_count"] == 2000
    assert after["inference_stats"]["success"]["count"] - before["inference_stats"]["success"]["count"] == 1


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (
            {"input": ["w1", text(30)]},
            400,
            f"text 1 has 32 tokens, but model 'stated' version 1 takes at most {LIMIT}",
        ),
        ({"input": [[5, 6]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": [5, 6]}, 400, "token ids"),
        ({"input": []}, 400, "empty list"),
        ({"input": None}, 400, "$.input"),
        ({"input": "w" * 1_000_001}, 400, "1000001 characters"),
        ({"input": ["w1"] * 20_000}, 400, "this one has 20000"),
        ({"dimensions": WIDTH + 1}, 400, f"the model has {WIDTH}"),
        ({"model": "ranker"}, 400, "/v1/rerank"),
        ({"model": "unstated"}, 400, "--pooling"),
        ({"model": "absent"}, 404, "'absent'"),
        ({"model": None}, 400, "$.model"),
    ],
)
def test_a_bad_call_gets_an_openai_error_that_names_the_cause(served, body, status, words):
    reply = served.post("/v1/embeddings", json={"model": "stated", "input": "w1"} | body)
    assert words in error(reply, status)["message"]
    assert reply.json()["error"]["type"] == "invalid_request_error"


def test_settings_change_under_load_without_a_failed_call(served, root, name):
    upload(served, name, root / "stated")
    allowed = [embeddings(TEXTS, pooling) for pooling in POOLINGS]

    def work(is_admin):
        for pooling in POOLINGS:
            if is_admin:
                change(served, name, pooling=pooling)
            for _ in range(4):
                found = embed(served, name, TEXTS, anew=True)
                expected = [embeddings(TEXTS, pooling)] if is_admin else allowed
                assert any(np.allclose(found, each, atol=1e-4) for each in expected)

    together(work, [True, False, False])
    change(served, name, pooling="mean", normalize=False, truncate=True, max_tokens=10, prompt="w7 ")
    prompted = [f"w7 {each}" for each in TEXTS]
    close(embed(served, name, TEXTS), embeddings(prompted, "mean", normalize=False, limit=10))
    assert change(served, name, pooling=None)["pooling"] == "cls"


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        ("stated", {"pooling": "average"}, "mean, cls, last or max"),
        ("stated", {"poling": "mean"}, "unknown field 'poling'"),
        ("stated", {"max_tokens": 0}, "max_tokens"),
        ("stated", {"kind": "rerank"}, "read-only"),
        ("stated", {"image": {"size": 8}}, "takes text"),
        ("ranker", {"pooling": "mean"}, "not embeddings"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(served, model, fields, words):
    assert words in error(served.patch(f"/v2/models/{model}/task", json=fields), 400)


def test_settings_travel_in_exports_and_variants_but_never_override_a_new_folder(served, root, name):
    upload(served, name, root / "stated")
    change(served, name, pooling="max")
    served.upload("exported", served.get(f"/v2/models/{name}/export").content)
    close(embed(served, "exported", TEXTS), embeddings(TEXTS, "max"))
    narrower = {"inputs": {"input_ids": {"datatype": "INT32"}}}
    assert served.post(f"/v2/models/{name}/adapt?name=adapted", json=narrower).status_code == 200
    close(embed(served, "adapted", TEXTS), embeddings(TEXTS, "max"))

    upload(served, name, root / "unstated")
    close(embed(served, name, TEXTS), embeddings(TEXTS, "max"))
    command = [sys.executable, "-m", "opserve", "push", root / "stated", "--name", name, "--url", served.url]
    subprocess.run(command, check=True, capture_output=True)
    close(embed(served, name, TEXTS), embeddings(TEXTS, "cls"))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (STATED | {"modules.json": steps("Pooling", "Dense")}, "a Dense step"),
        ({POOLING: {"pooling_mode": "weightedmean"}}, "weightedmean"),
        ({POOLING: {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}}, "not offered"),
        (STATED | {"tokenizer.json": {}}, "tokenizer.json cannot be read"),
        ({"config.json": []}, "config.json is not valid"),
    ],
)
def test_a_folder_that_would_give_other_vectors_is_refused_text(served, tmp_path, name, files, words):
    upload(served, name, folders.write(tmp_path / "folder", files=files))
    assert words in error(call(served, name, "w1"), 400)["message"]


def test_a_graph_with_its_own_pooling_is_used_as_it_is(served, tmp_path, name):
    model = folders.headed("sentence_embedding", 5)
    files = STATED | {"modules.json": steps("Pooling", "Dense")}
    upload(served, name, folders.write(tmp_path / "folder", model, files))
    close(embed(served, name, TEXTS), folders.outputs(model, TEXTS))


@pytest.mark.parametrize("query_words", [3, 10, 11, 20])
def test_reranking_cuts_pairs_as_tokenizers_does_and_says_so(served, query_words):
    query, documents = text(query_words, 99), [text(words, words) for words in (0, 4, 10, 11, 20, 21, 300)]
    logits = np.ravel(folders.outputs(folders.headed("logits", 1), [(query, each) for each in documents]))
    given = [{"text": documents[0]}, *documents[1:]]
    body = {"model": "ranker", "query": query, "documents": given, "top_n": 6, "return_documents": True}
    reply = served.post("/v2/rerank", json=body).json()
    best = np.argsort(-logits)[:6].tolist()
    assert [each["index"] for each in reply["results"]] == best
    assert [each["document"]["text"] for each in reply["results"]] == [documents[index] for index in best]
    close([each["relevance_score"] for each in reply["results"]], 1 / (1 + np.exp(-logits[best])))
    cut = [index for index, each in enumerate(documents) if len(each.split()) + query_words + 3 > LIMIT]
    assert str(cut) in reply["meta"]["warnings"][0]


def test_a_path_takes_the_option_keeps_its_settings_and_follows_its_tokenizer(tmp_path):
    folder = folders.write(tmp_path / "mine")
    with Server(
        folder, "--pooling", "last", "--api-key", "k", headers={"authorization": "Bearer k"}
    ) as server:
        close(embed(server, "mine", TEXTS), embeddings(TEXTS, "last"))
        refused = server.post("/v1/embeddings", json={}, headers={"authorization": "Bearer other"})
        assert error(refused, 401)["code"] == "invalid_api_key"
        change(server, "mine", pooling="max")
        server.restart()
        close(embed(server, "mine", TEXTS), embeddings(TEXTS, "max"))
        folders.tokenizer(shift=1).save(str(folder / "tokenizer.json"))
        shifted = embeddings(TEXTS, "max", shift=1)
        eventually(lambda: np.allclose(embed(server, "mine", TEXTS), shifted, atol=1e-4))


def test_a_fixed_length_is_filled_and_limits_the_texts(served, tmp_path, name):
    model = folders.encoder()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[1].dim_value = 22
    upload(served, name, folders.write(tmp_path / "folder", model, STATED))
    assert change(served, name, pooling="last")["max_tokens"] == 22
    close(embed(served, name, TEXTS), embeddings(TEXTS, "last"))
    assert "at most 22" in error(served.patch(f"/v2/models/{name}/task", json={"max_tokens": 23}), 400)


def test_texts_run_alone_where_rows_influence_each_other(served, tmp_path, name):
    head = """first = Gather<axis = 1>(last_hidden_state, zero)
        largest = ReduceMax(first)
        sentence_embedding = Div(first, largest)"""
    model = folders.encoder(f"float[N, {WIDTH}] sentence_embedding", head, zero=0)
    upload(served, name, folders.write(tmp_path / "folder", model, {"modules.json": steps("Pooling")}))
    close(embed(served, name, TEXTS), folders.outputs(model, TEXTS))


def test_callers_that_leave_hold_no_version_back(served, root, name):
    upload(served, name, root / "stated")
    body = json.dumps({"model": name, "input": TEXTS * 20}).encode()
    for _ in range(50):
        with socket.create_connection(("127.0.0.1", served.port)) as connection:
            connection.sendall(
                b"POST /v1/embeddings HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
            time.sleep(0.002)
    close(embed(served, name, TEXTS), embeddings(TEXTS, "cls"))
    copies = len(list(served.temporary.rglob("tokenizer.json")))
    served.delete(f"/v2/models/{name}")
    eventually(lambda: sum("tokenizer.json" in files for *_, files in os.walk(served.temporary)) < copies)


def test_several_exports_without_the_usual_name_are_listed(served, tmp_path, name):
    exports = folders.write(tmp_path / "folder") / "onnx"
    shutil.copy(exports / "model.onnx", exports / "model_fp16.onnx")
    (exports / "model.onnx").rename(exports / "model_int8.onnx")
    with pytest.raises(AssertionError, match=r"model_fp16.onnx, onnx/model_int8.onnx"):
        upload(served, name, exports.parent)

"""Requests and uploads as people send them get the result of the clean form, or a clear message."""

import gzip
import json
import pickle
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
import safetensors.numpy

from tests import models
from tests.e2e.safety.wire import Wire, ask, chunked, connect, head, message, tarred, zipped
from tests.harness import error

INFER = "/v2/models/whole/infer"
INPUT = {"name": "x", "datatype": "INT32", "shape": [2, 2], "data": [1, -2, 30, 4]}
CLEAN = json.dumps({"inputs": [INPUT]}).encode()
MODEL = models.plus(1).SerializeToString()
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}


def with_input(more=None, **changes):
    return json.dumps({"inputs": [INPUT | changes]} | (more or {})).encode()


def outputs(reply):
    assert reply.status == 200, reply
    return json.loads(reply.body)["outputs"]


FORMS = {
    "no content type": (CLEAN, {}),
    "curl's content type": (CLEAN, {"Content-Type": "application/x-www-form-urlencoded"}),
    "text": (CLEAN, {"Content-Type": "text/plain; charset=latin-1"}),
    "byte-order mark": (b"\xef\xbb\xbf" + CLEAN, {}),
    "UTF-16": (CLEAN.decode().encode("utf-16"), {}),
    "pretty": (json.dumps({"inputs": [INPUT]}, indent="\t").replace("\n", "\r\n").encode() + b"\r\n", {}),
    "key order": (json.dumps({"inputs": [dict(reversed(INPUT.items()))]}).encode(), {}),
    "floats": (with_input(shape=[2.0, 2.0], data=[1.0, -2.0, 30.0, 4.0]), {}),
    "exponents": (CLEAN.replace(b"30", b"3.000e+01"), {}),
    "nested": (with_input(data=[[1, -2], [30, 4]]), {}),
    "nulls": (with_input({"id": None, "parameters": None, "outputs": None}, parameters=None), {}),
    "null parameters": (
        with_input(
            {
                "parameters": {"timeout": None},
                "outputs": [{"name": "y", "parameters": {"binary_data": None}}],
            },
            parameters={"binary_data_size": None, "layout": None},
        ),
        {},
    ),
    "further keys": (with_input({"model_name": "whole", "parameters": {"mine": [1]}}, note="x"), {}),
    "gzip": (gzip.compress(CLEAN), {"Content-Encoding": "gzip"}),
    "deflate": (zlib.compress(CLEAN), {"Content-Encoding": "deflate"}),
    "bare deflate": (zlib.compress(CLEAN, wbits=-15), {"Content-Encoding": "deflate"}),
    "offer of HTTP/2": (CLEAN, H2C),
    "close": (CLEAN, {"Connection": "close"}),
}


@pytest.mark.parametrize("framing", [message, chunked])
@pytest.mark.parametrize("form", FORMS)
def test_a_request_in_any_form(plain, form, framing):
    assert outputs(ask(plain, framing("POST", INFER, *FORMS[form]))) == [INPUT | {"name": "y"}]


def test_http_1_0(plain):
    assert outputs(ask(plain, message("POST", INFER, CLEAN, version="1.0"))) == [INPUT | {"name": "y"}]


@pytest.mark.parametrize("process", ["supervisor", "follower"])
def test_an_upload_with_expect_or_chunks_or_an_offer_of_http_2(strict, name, process):
    path = f"/v2/models/{name}"
    with connect(strict, process) as wire:
        expect = head("PUT", path, {"Content-Length": len(MODEL), "Expect": "100-continue"})
        assert wire.ask(expect).status == 100
        replies = [
            wire.ask(each) for each in (MODEL, chunked("PUT", path, MODEL), message("PUT", path, MODEL, H2C))
        ]
    assert [json.loads(each.body)["version"] for each in replies] == ["1", "2", "3"]


def test_an_inference_with_expect(plain):
    with Wire(plain) as wire:
        assert (
            wire.ask(head("POST", INFER, {"Content-Length": len(CLEAN), "Expect": "100-continue"})).status
            == 100
        )
        assert outputs(wire.ask(CLEAN)) == outputs(wire.ask(message("POST", INFER, CLEAN)))


@pytest.mark.parametrize("process", ["supervisor", "follower"])
@pytest.mark.parametrize(("path", "status"), [("/v2/nothing", 404), ("/v2/models/_bad", 400)])
def test_a_refused_expectation_ends_the_connection(strict, process, path, status):
    """The next request would otherwise be taken for the body that was never sent."""
    with connect(strict, process) as wire:
        assert wire.ask(head("PUT", path, {"Content-Length": 99, "Expect": "100-continue"})).status == status
        assert wire.is_closed()


@pytest.mark.parametrize("framing", [message, chunked])
def test_requests_before_a_broken_one_are_answered_first(plain, framing):
    with Wire(plain) as wire:
        wire.send(3 * framing("POST", INFER, CLEAN) + b"\x16\x03\x01 nonsense\r\n\r\n")
        assert [wire.reply().status for _ in range(4)] == [200, 200, 200, 400]
        assert wire.is_closed()


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (
            b'\xef\xbb\xbf{\r\n  "mode": null,\r\n  "max_batch_size": 8.0\r\n}\r\n',
            {"Content-Type": "text/plain"},
        ),
        (b'{"max_batch_size": 8, "max_queue_delay_ms": null}', {}),
        (gzip.compress(b'{"max_batch_size": 8}'), {"Content-Encoding": "gzip"}),
    ],
)
def test_a_setting_in_any_form(plain, body, headers):
    clean = plain.batching("whole", max_batch_size=8)
    plain.batching("whole", max_batch_size=None)
    assert plain.patch("/v2/models/whole/batching", content=body, headers=headers).json() == clean


FILES = {"model.onnx": MODEL, "labels.txt": b"cat\ndog\n"}
IN_FOLDER = {f"My Model/{name}": content for name, content in FILES.items()}
LITTER = {"__MACOSX/My Model/._model.onnx": b"\0\5\x16\7", ".DS_Store": b"\0", "My Model/._model.onnx": b"\0"}
ARCHIVES = {
    "macOS zip": zipped({"My Model/": b""} | IN_FOLDER | LITTER),
    "Windows zip": zipped({"m\\": b"", "m\\desktop.ini": b""} | {f"m\\{n}": c for n, c in FILES.items()}),
    "tar of a dot": tarred({".": {"type": tarfile.DIRTYPE}} | {f"./{n}": c for n, c in FILES.items()}),
    **{f"tar.{kind}": tarred(IN_FOLDER | LITTER, kind) for kind in ("gz", "bz2", "xz")},
    "Latin-1 tar": tarred(
        {"modèle.onnx": MODEL, "labels.txt": FILES["labels.txt"]},
        format=tarfile.GNU_FORMAT,
        encoding="latin-1",
    ),
}


@pytest.mark.parametrize("form", ARCHIVES)
def test_an_archive_in_any_form_is_the_same_version(plain, form):
    """Other content for the version would be a 409."""
    if plain.status("/v2/models/packed") != 200:
        plain.upload("packed", zipped(FILES))
    assert plain.upload("packed/versions/1", ARCHIVES[form])["version"] == "1"


def flipped(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


WEIGHTY = models.mlp(width=200).SerializeToString()
NOT_MODELS = {
    "pointer": (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
        "Git LFS pointer",
    ),
    "zipped pointer": (
        zipped({"m.onnx": b"version https://git-lfs.github.com/spec/v1\n"}),
        "Git LFS pointer",
    ),
    "checkpoint": (zipped({"archive/data.pkl": pickle.dumps({}), "archive/data/0": b"\0"}), "PyTorch"),
    "old checkpoint": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint"),
    "pickle": (pickle.dumps({"a": 1}), "pickle"),
    "safetensors": (safetensors.numpy.save({"w": np.zeros(2)}), "safetensors"),
    "safetensors that begin like a pickle": ((640).to_bytes(8, "little") + b'{"w"', "safetensors"),
    "page": (b"<!DOCTYPE html><html>", "HTML"),
    "form": (b"--------1234\r\nContent-Disposition: form-data\r\n\r\n" + MODEL, "multipart"),
    "nothing": (b"", "empty"),
    "cut model": (WEIGHTY[:3000], "cut off"),
    "cut zip": (zipped({"m.onnx": WEIGHTY})[:3000], "cut off"),
    "cut tar.gz": (tarred({"m.onnx": WEIGHTY}, "gz")[:3000], "cut off"),
    "tar cut between members": (tarred(FILES)[:1024], "cut off"),
    "tar.gz with a flipped bit": (
        flipped(tarred({"m.onnx": WEIGHTY}, "gz", compresslevel=0), 3000),
        "damaged",
    ),
    "zip with a flipped bit": (flipped(zipped({"m.onnx": WEIGHTY}, zipfile.ZIP_STORED), 3000), "damaged"),
}


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_what_is_not_a_model_is_named(plain, kind):
    content, words = NOT_MODELS[kind]
    assert words in error(plain.put("/v2/models/mistaken", content=content), 400)
    assert plain.status("/v2/models/mistaken") == 404

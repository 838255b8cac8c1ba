"""The store on an S3 that is slow, drops requests or reports conflicts."""

import asyncio
import collections
import random
import time

import numpy as np
import pytest

from opserve.runtime.core.bundle import VersionSettings
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.store import s3 as s3_module
from opserve.runtime.store.store import Store, StoreDownError
from tests import models
from tests.harness import Server, eventually
from tests.runtime.store.mock_s3 import MockS3


@pytest.fixture
def s3(monkeypatch):
    with MockS3() as mock:
        for name, value in mock.env.items():
            monkeypatch.setenv(name, value)
        yield mock


def commit(s3, folder, content=b"model", version=None):
    (folder / "upload").write_bytes(content)
    return asyncio.run(
        Store(s3.location).commit("m", version, folder / "upload", "digest", VersionSettings())
    )


def stored(s3, folder, version=1):
    store = Store(s3.location)
    asyncio.run(store.download(asyncio.run(store.record("m", version)), folder / "download"))
    return (folder / "download").read_bytes()


@pytest.mark.parametrize("fault", [500, 503, "drop"])
def test_each_request_of_a_transfer_is_retried(s3, tmp_path, fault):
    attempts = collections.Counter()

    def fail_at_first(method, key, query):
        attempts[request := (method, key, str(query))] += 1
        return fault if "blobs" in key and attempts[request] == 1 else None

    s3.fault, content = fail_at_first, random.Random(0).randbytes(17 << 20)
    assert commit(s3, tmp_path, content) == 1
    assert stored(s3, tmp_path) == content


def test_a_part_that_stalls_is_sent_again(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "2s")
    stalls = [4]

    def stall_once(method, key, query):
        if query.get("partNumber") == "2" and stalls:
            time.sleep(stalls.pop())
            return "drop"

    s3.fault, content = stall_once, random.Random(0).randbytes(6 << 20)
    assert commit(s3, tmp_path, content) == 1
    assert stored(s3, tmp_path) == content and not stalls


@pytest.mark.parametrize("version", [None, 1])
def test_a_conflict_is_not_a_taken_version(s3, tmp_path, version):
    conflicts = [409, 409]
    s3.fault = lambda method, key, _: method == "PUT" and "index" in key and conflicts and conflicts.pop()
    assert commit(s3, tmp_path, version=version) == 1
    assert stored(s3, tmp_path) == b"model" and not conflicts
    assert commit(s3, tmp_path, b"other", version) == (None if version else 2)
    assert stored(s3, tmp_path) == b"model"


def test_a_lasting_conflict_is_an_outage(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_module, "_CONFLICT_PAUSES_SECONDS", (0, 0))
    s3.fault = lambda method, key, _: method == "PUT" and "index" in key and 409
    with pytest.raises(StoreDownError):
        commit(s3, tmp_path)


@pytest.mark.parametrize("limit", ["200ms", "0.2"])
def test_aws_timeout_can_shorten_the_wait(s3, monkeypatch, limit):
    monkeypatch.setenv("AWS_TIMEOUT", limit)
    s3.fault = lambda *_: time.sleep(2)
    with pytest.raises(StoreDownError):
        asyncio.run(Store(s3.location).listing())


def test_a_bad_aws_timeout_is_named(s3, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "soon")
    with pytest.raises(InvalidError, match='"soon"'):
        Store(s3.location)


@pytest.mark.slow
def test_aws_timeout_can_lengthen_the_wait(s3, monkeypatch):
    s3.fault = lambda method, key, query: time.sleep(6 if "list-type" in query else 0)
    with pytest.raises(StoreDownError):
        asyncio.run(Store(s3.location).listing())
    monkeypatch.setenv("AWS_TIMEOUT", "60")
    assert asyncio.run(Store(s3.location).listing()) == {}


@pytest.mark.slow
def test_a_slow_link_carries_an_upload_and_a_long_listing(s3, tmp_path):
    content = random.Random(0).randbytes(20 << 20)
    s3.bytes_per_second = len(content) / 35
    assert commit(s3, tmp_path, content) == 1
    s3.objects |= {f"prefix/index/other{number}@1.version": b"" for number in range(999)}
    s3.bytes_per_second = 25_000
    assert len(asyncio.run(Store(s3.location).listing())) == 1000
    s3.bytes_per_second = None
    assert stored(s3, tmp_path) == content


def test_keyless_probes_cost_few_listings_and_new_models_are_still_found(s3):
    key = {"headers": {"Authorization": "Bearer key"}}
    with Server("--api-key=key", store=s3.location, **key) as server:
        server.upload("first", models.plus(1))
        record = s3.objects["prefix/index/first@1.version"]

        def probe(name):
            return server.get(f"/v2/models/{name}/ready", headers={"Authorization": ""}).status_code

        # Each new record stands for an upload to another replica.
        s3.objects["prefix/index/second@1.version"] = record
        assert probe("second") == 200

        listings, began = s3.listings, time.monotonic()
        assert {probe(f"unknown{number}") for number in range(200)} == {404}
        assert s3.listings - listings <= 7 + 1.5 * (time.monotonic() - began)

        s3.objects["prefix/index/third@1.version"] = record
        assert server.infer("third", {"x": np.float32([[1]])})["y"] == 2
        s3.objects["prefix/index/fourth@1.version"] = record
        assert eventually(lambda: probe("fourth") == 200)

import asyncio
import shutil

import pytest

from opserve.runtime.core import errors
from tests.runtime.lifecycle.fakes import until

EVERY_VERSION = '{"version_policy": {"all": {}}}'


def write(replica, text, number=1):
    file = replica.path / f"m/{number}/model.onnx"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


async def poll(replica):
    """A poll at start waits for its loads, and does not wait for files to settle."""
    await replica.folder_source.poll(at_start=True)


async def test_a_bad_replacement_is_reported_while_the_old_file_serves(replica):
    write(replica, "old")
    await poll(replica)
    old = replica.registry.loaded("m")
    write(replica, "bad")
    await poll(replica)
    assert (replica.answer(), replica.index()) == ("old", [("m", 1, "READY", "this is no model")])
    write(replica, "old")
    await poll(replica)
    assert replica.registry.loaded("m") is old and replica.index() == [("m", 1, "READY", "")]
    await replica.holds_only_what_serves()


async def test_no_version_leaves_service_until_its_successor_has_loaded(replica):
    write(replica, "one")
    await poll(replica)
    shutil.rmtree(replica.path / "m/1")
    write(replica, "bad", number=2)
    await poll(replica)
    assert replica.index() == [("m", 1, "READY", ""), ("m", 2, "UNAVAILABLE", "this is no model")]
    write(replica, "second", number=2)
    await poll(replica)
    assert replica.index() == [("m", 2, "READY", "")]
    await replica.holds_only_what_serves()


async def test_a_shortage_is_retried_although_no_file_changes(replica):
    write(replica, "one")
    replica.devices[1].failure = errors.out_of("file descriptors")
    await poll(replica)
    assert "run out of file descriptors" in replica.index()[0][3]
    replica.devices[1].failure = None
    await poll(replica)
    assert replica.answer() == "one"
    await replica.holds_only_what_serves()


async def test_a_removed_model_is_unloaded_but_a_volume_that_drops_out_keeps_its_models(replica):
    write(replica, "one")
    await poll(replica)
    shutil.rmtree(replica.path)
    await poll(replica)
    assert replica.answer() == "one"
    replica.path.mkdir()
    await poll(replica)
    assert replica.index() == []
    await replica.holds_only_what_serves()


@pytest.mark.parametrize("served_before", [False, True])
async def test_a_load_request_with_one_bad_version_changes_nothing(replica, served_before):
    if served_before:
        write(replica, "old")
        await poll(replica)
    before, files = replica.index(), {"1/model.onnx": b"bad", "2/model.onnx": b"good"}
    with pytest.raises(errors.InvalidError, match="failed to load 'm': this is no model"):
        await replica.control.load("m", EVERY_VERSION, files)
    assert replica.index() == before
    await replica.holds_only_what_serves()


async def test_files_from_a_load_request_are_put_back_for_a_reload(replica):
    await replica.control.load("m", EVERY_VERSION, {"1/model.onnx": b"sent"})
    await replica.control.unload("m")
    await replica.holds_only_what_serves(sent_folders=1)
    shutil.rmtree(next(each for each in replica.scratch.root.iterdir() if each.is_dir()))
    await replica.control.load("m", None, {})
    assert replica.answer() == "sent"
    await replica.holds_only_what_serves(sent_folders=1)


async def test_the_next_poll_finishes_what_a_cancelled_load_began(replica):
    write(replica, "old")
    await poll(replica)
    write(replica, "newer")
    replica.devices[0].gate.is_shut = True
    task = asyncio.create_task(replica.control.load("m", None, {}))
    await until(lambda: replica.devices[0].gate.waiting)
    task.cancel()
    await asyncio.wait([task])
    assert replica.answer() == "old" and not replica.registry.is_loading("m")
    replica.devices[0].gate.is_shut = False
    await poll(replica)
    assert replica.answer() == "newer"
    await replica.holds_only_what_serves()


async def test_a_name_belongs_to_the_source_that_had_it_first(replica):
    await replica.upload("uploaded")
    write(replica, "from the path")
    (replica.path / "other.onnx").write_text("from the path")
    await poll(replica)
    assert replica.answer() == "uploaded"
    assert "name is taken" in replica.folder_source.unserved()[0].reason
    with pytest.raises(errors.ConflictError):
        await replica.upload("uploaded", name="other")

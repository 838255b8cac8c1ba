import asyncio
import shutil

import pytest

from opserve.runtime.core import errors
from opserve.runtime.core.build import Build
from opserve.runtime.ipc.peer import PeerLostError
from opserve.runtime.lifecycle import registry as registry_module
from tests.runtime.lifecycle.fakes import FakeFollower, until


async def test_a_replaced_version_stays_open_until_its_requests_end(replica):
    old = await replica.admit("old")
    replica.executor.gate.is_shut = True
    await replica.admit("new")
    await until(lambda: replica.executor.gate.waiting)
    assert replica.answer() == "new"
    assert old.base.key in replica.devices[0].hostings and old.folder.exists()
    replica.executor.gate.is_shut = False
    await replica.holds_only_what_serves()


async def test_a_version_that_one_device_cannot_open_leaves_nothing_on_the_other(replica):
    await replica.admit("old")
    replica.devices[1].failure = errors.out_of("memory")
    with pytest.raises(errors.ShortageError):
        await replica.admit("new")
    assert replica.answer() == "old"
    await replica.holds_only_what_serves()


async def test_a_cancelled_load_leaves_no_trace(replica):
    async def load():
        with replica.registry.loading("m", [1], "path"):
            await replica.admit("new")

    replica.devices[1].gate.is_shut = True
    task = asyncio.create_task(load())
    await until(lambda: replica.devices[1].gate.waiting)
    with pytest.raises(errors.UnavailableError, match="still loading"):
        replica.registry.loaded("m")
    task.cancel()
    await asyncio.wait([task])
    assert replica.index() == []
    await replica.holds_only_what_serves()


async def test_only_failures_that_may_pass_are_retried(replica):
    registry = replica.registry
    registry.fail("broken", 1, "path", errors.InvalidError("no model"))
    registry.fail("short", 1, "path", OSError(24, "Too many open files"))
    registry.fail("pipeline", 1, "path", errors.NotFoundError("no step"))
    assert list(filter(registry.needs_retry, registry.names())) == ["short"]
    await replica.admit("step")
    assert list(filter(registry.needs_retry, registry.names())) == ["short", "pipeline"]


async def test_a_late_follower_delays_no_change_but_keeps_the_old_version_open(replica, monkeypatch):
    monkeypatch.setattr(registry_module, "_FOLLOWER_SECONDS", 0.01)
    old, follower = await replica.admit("old"), FakeFollower()
    assert [model.key for model in replica.registry.add_follower(follower)] == [old.base.key]
    await replica.admit("new")
    await until(lambda: len(follower.calls) == 2)
    assert [(name, answer.done()) for name, answer in follower.calls] == [
        ("publish", False),
        ("retire", False),
    ]
    assert replica.answer() == "new" and old.base.key in replica.devices[0].hostings
    for _, answer in follower.calls:
        answer.set_exception(PeerLostError())
    await replica.holds_only_what_serves()


async def test_a_caller_that_leaves_while_followers_are_told_still_retires_the_old_version(replica):
    await replica.admit("old")
    replica.registry.add_follower(follower := FakeFollower())
    task = asyncio.create_task(replica.admit("new"))
    await until(lambda: follower.calls)
    task.cancel()
    await until(lambda: len(follower.calls) == 2)
    for _, answer in follower.calls:
        answer.set_result(None)
    await replica.holds_only_what_serves()
    assert replica.answer() == "new"


async def test_removing_all_versions_never_falls_back_to_an_older_one(replica):
    for number in (1, 2, 3):
        await replica.admit(str(number), number=number)
    replica.registry.add_follower(follower := FakeFollower())
    task = asyncio.create_task(replica.registry.remove("m", [3, 1, 2]))
    while not task.done():
        assert replica.executor.catalog.versions("m")[-1:] in ([3], [])
        for _, answer in follower.calls:
            if not answer.done():
                answer.set_result(None)
        await asyncio.sleep(0)
    assert replica.index() == []


async def test_a_swap_changes_one_device_and_outlasts_a_change_of_settings(replica):
    version, faster = await replica.admit("text"), Build("faster")
    version.placements["cpu:1"].plan = {"of": "the old build"}
    await replica.registry.swap_build(version, "cpu:1", faster)
    await replica.settings_editor.change(version, "batching", {"max_batch_size": 2})
    assert [each.hostings[version.base.key].build for each in replica.devices] == [version.original, faster]
    assert replica.registry.loaded("m") is version and version.placements["cpu:1"].plan is None


async def test_a_swap_that_fails_or_comes_too_late_changes_nothing(replica):
    version = await replica.admit("text")
    replica.devices[0].failure = errors.InvalidError("it does not open")
    with pytest.raises(errors.InvalidError):
        await replica.registry.swap_build(version, "cpu:0", Build("broken"))
    assert version.placements["cpu:0"].build == version.original
    await replica.registry.remove("m", [1])
    with pytest.raises(errors.NotFoundError):
        await replica.registry.swap_build(version, "cpu:1", Build("late"))
    await replica.holds_only_what_serves()


async def test_deleted_files_are_put_back_before_they_are_read(replica):
    version = await replica.admit("text")
    shutil.rmtree(version.folder)
    assert (await replica.loader.files_of(version)).model.read_text() == "text"

"""A held version must never get unversioned requests, in whatever order a replica learns of it."""

import asyncio

import pytest

from opserve.runtime.core import errors
from opserve.runtime.lifecycle.rollouts import Rollouts
from opserve.runtime.store.store import alias
from tests.runtime.lifecycle.fakes import until


async def hold(replica, text):
    async with replica.scratch.temporary() as folder:
        (folder / "sent").write_text(text)
        await replica.uploads.add("m", None, folder / "sent", promote=False)


async def weigh(replica, weights):
    await Rollouts(replica.store, replica.store_source, replica.registry).change("m", {"weights": weights})


def record_routing(replica):
    """Returns a set that gains each version that could get a request, after every change to the catalog."""
    catalog, routed = replica.executor.catalog, set()
    elect = catalog._elect

    def elect_and_record(name):
        elect(name)
        routed.update(catalog.shares(name))

    catalog._elect = elect_and_record
    return routed


async def test_no_replica_routes_to_a_held_version(replica, new_replica):
    await replica.upload("one")
    running, uploading = new_replica(), new_replica()
    for each in (running, uploading):
        await each.store_source.sync(wait=True)
    await hold(replica, "two")
    restarted = new_replica()
    routed = [record_routing(each) for each in (replica, running, uploading, restarted)]
    await uploading.upload("three")  # It has not polled since the hold.
    for each in (replica, running, uploading, restarted):
        await each.store_source.sync(wait=True)
        assert each.answer(number=3) == "three"
    await running.control.unload("m")
    await running.control.load("m", None, {})
    assert routed == [{1}] * 4


async def test_a_hold_keeps_the_version_that_another_replica_has_just_promoted(replica, new_replica):
    await replica.upload("one")
    await (other := new_replica()).store_source.sync(wait=True)
    await replica.upload("two")
    await hold(other, "three")
    assert other.answer() == "two"


async def test_a_replica_answers_with_the_old_version_until_the_promoted_one_loads(replica, new_replica):
    await replica.upload("one")
    await (other := new_replica()).store_source.sync(wait=True)
    await hold(replica, "two")
    await hold(replica, "three")
    await weigh(replica, {2: 1})
    routed, gate = record_routing(other), other.devices[0].gate
    gate.is_shut = True
    syncing = asyncio.create_task(other.store_source.sync(wait=True))
    await until(lambda: gate.waiting)
    assert other.answer() == "one"
    gate.is_shut = False
    await syncing
    assert other.answer() == "two" and routed == {1, 2}


async def test_a_weighted_version_that_fails_to_load_promotes_no_other(replica, new_replica):
    await replica.upload("one")
    await hold(replica, "two")
    (replica.store_folder / "blobs" / (await replica.store.record("m", 1)).blob).write_text("bad")
    await (other := new_replica()).store_source.sync(wait=True)
    assert other.answer(number=2) == "two"
    with pytest.raises(errors.NotFoundError, match="damaged"):
        other.registry.loaded("m")


async def test_damaged_weights_hold_every_version_until_they_are_set_again(replica, new_replica):
    await replica.upload("one")
    await hold(replica, "two")
    (replica.store_folder / "index/m@0.weights").write_text("{")
    await (other := new_replica()).store_source.sync(wait=True)
    with pytest.raises(errors.NotFoundError, match="held"):
        other.answer()
    await weigh(other, {1: 1})
    assert other.answer() == "one"


async def test_deleting_a_model_ends_its_hold_but_not_before_its_versions(replica, new_replica):
    await replica.upload("one")
    await hold(replica, "two")
    await (other := new_replica()).store_source.sync(wait=True)
    routed = [record_routing(each) for each in (replica, other)]
    await replica.uploads.delete("m", None)
    await replica.upload("three")
    await other.store_source.sync(wait=True)
    assert all(2 not in each for each in routed)
    assert other.answer() == replica.answer() == "three"


async def test_a_first_version_can_be_held(replica):
    await hold(replica, "one")
    with pytest.raises(errors.NotFoundError, match="held"):
        replica.registry.loaded("m")
    await weigh(replica, None)
    assert replica.answer() == "one"


async def test_a_new_folder_in_a_path_is_held_and_pushes_no_weighted_version_out(replica, new_replica):
    async def add_and_load(each, number):
        (folder := replica.path / f"m/{number}").mkdir(parents=True, exist_ok=True)
        (folder / "model.onnx").write_text(f"v{number}")
        (folder.parent / "config.pbtxt").write_text("version_policy { latest { num_versions: 1 } }")
        await each.store_source.list_store()
        await each.folder_source.load("m", None, {})

    await add_and_load(replica, 1)
    await weigh(replica, {1: 1})
    for each in (replica, new_replica()):
        routed = record_routing(each)
        await add_and_load(each, 2)
        assert (each.answer(), each.answer(number=2), routed) == ("v1", "v2", {1})


async def test_a_replica_loads_the_path_version_that_another_rolls_back_to(replica):
    for number in (1, 2):
        (folder := replica.path / f"m/{number}").mkdir(parents=True)
        (folder / "model.onnx").write_text(f"v{number}")
    (replica.path / "m/config.pbtxt").write_text("version_policy { latest { num_versions: 1 } }")
    await replica.folder_source.poll(at_start=True)
    await replica.store.save_traffic(alias("m"), "weights", b'{"1": 1}')
    await replica.store_source.sync(wait=True)
    assert replica.answer() == "v2"
    await replica.folder_source.poll(at_start=True)
    assert replica.answer() == "v1" and not replica.registry.needs_retry("m")

import asyncio
import contextlib

import pytest

from opserve.runtime.core import errors
from tests.runtime.lifecycle.fakes import until


@contextlib.contextmanager
def store_down(replica):
    """A file in place of the store's folder makes every operation fail."""
    away = replica.store_folder.rename(replica.store_folder.with_name("away"))
    replica.store_folder.touch()
    yield
    replica.store_folder.unlink()
    away.rename(replica.store_folder)


async def test_a_replica_follows_uploads_settings_and_deletions(replica, new_replica):
    other = new_replica()
    await replica.upload("one")
    await replica.settings_editor.change(await replica.upload("two"), "batching", {"max_batch_size": 3})
    await other.store_source.sync(wait=True)
    assert other.answer() == "two" and other.registry.loaded("m").model.batching.max_batch_size == 3
    assert [each.eager for each in other.devices[0].hostings.values()] == [True, False]
    await replica.uploads.delete("m", 2)
    await other.store_source.sync(wait=True)
    assert other.index() == [("m", 1, "READY", "")]
    await other.holds_only_what_serves()


async def test_a_store_that_is_down_refuses_changes_and_unloads_nothing(replica):
    await replica.upload("one")
    with store_down(replica):
        assert not await replica.store_source.sync(wait=True)
        for change in (replica.upload("two"), replica.uploads.delete("m", None)):
            with pytest.raises(errors.UnavailableError, match="store"):
                await change
        assert replica.index() == [("m", 1, "READY", "")]
    assert await replica.store_source.sync(wait=True)
    await replica.holds_only_what_serves()


async def test_a_shortage_is_retried_and_a_damaged_file_is_not(replica, new_replica):
    await replica.upload("damaged", name="a")
    next((replica.store_folder / "blobs").iterdir()).write_text("other")
    await replica.upload("good", name="b")
    other = new_replica()
    other.devices[0].failure = errors.out_of("memory")
    await other.store_source.sync(wait=True)
    assert [state for _, _, state, _ in other.index()] == ["UNAVAILABLE"] * 2
    other.devices[0].failure = None
    await other.store_source.sync(wait=True)
    assert other.answer("b") == "good"
    assert "checksum" in other.index()[0][3] and not other.registry.needs_retry("a")
    await other.holds_only_what_serves()


async def test_a_failed_or_cancelled_upload_is_neither_stored_nor_listed(replica):
    with pytest.raises(errors.InvalidError):
        await replica.upload("bad")
    replica.devices[0].gate.is_shut = True
    task = asyncio.create_task(replica.upload("good"))
    await until(lambda: replica.devices[0].gate.waiting)
    task.cancel()
    await asyncio.wait([task])
    assert (replica.index(), await replica.store.listing()) == ([], {})
    await replica.holds_only_what_serves()


@pytest.mark.parametrize(
    ("number", "text", "expected"), [(None, "mine", 2), (1, "theirs", 1), (1, "mine", None)]
)
async def test_another_replica_takes_the_number_during_an_upload(
    replica, new_replica, number, text, expected
):
    replica.devices[0].gate.is_shut = True
    task = asyncio.create_task(replica.upload(text, number=number))
    await until(lambda: replica.devices[0].gate.waiting)
    await new_replica().upload("theirs")
    replica.devices[0].gate.is_shut = False
    if expected:
        key = (await task).base.key
        assert replica.answer(number=expected) == text
        assert replica.devices[0].hostings[key].model.version == expected
    else:
        with pytest.raises(errors.ConflictError, match="other content"):
            await task
    await replica.holds_only_what_serves()


async def test_an_unloaded_model_stays_out_of_service_until_it_is_loaded(replica, new_replica):
    await replica.upload("one", name="caf\u00e9")
    await replica.control.unload("cafe\u0301")
    await new_replica().upload("two", name="cafe\u0301")
    await replica.store_source.sync(wait=True)
    assert replica.index() == [("caf\u00e9", 1, "UNAVAILABLE", "unloaded")]
    await replica.control.load("cafe\u0301", None, {})
    assert [replica.answer("caf\u00e9", number) for number in (1, 2)] == ["one", "two"]
    await replica.holds_only_what_serves()

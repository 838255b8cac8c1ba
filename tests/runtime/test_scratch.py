"""The working folder under a cleaner."""

import asyncio
import contextlib
import os
import shutil
import tempfile

import psutil
import pytest

from opserve.runtime.core import errors
from opserve.runtime.files import scratch

FILES = {"empty": b"", "small": b"abc", "a/b/large": os.urandom(300_001)}


@pytest.fixture
def work():
    work = scratch.Scratch()
    yield work
    work.close()


def filled(work):
    folder = work.new_folder()
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_kept_files_come_back_every_time_and_leave_nothing_once_removed(work):
    async def main():
        descriptors = psutil.Process().num_fds()
        await work.keep(folder := filled(work))
        assert psutil.Process().num_fds() == descriptors
        for _ in range(3):
            shutil.rmtree(work.root)
            await work.restore(folder)
            assert {name: (folder / name).read_bytes() for name in FILES} == FILES
        assert work.root.stat().st_mode & 0o077 == 0
        await work.remove(folder)
        await work.tidy()
        assert not folder.exists()

    asyncio.run(main())
    assert not [each for each in psutil.Process().memory_maps() if str(work.root) in each.path]


def test_a_folder_that_was_cleaned_while_it_was_filled_is_not_kept(work):
    folder = filled(work)
    for path in [*work.root.glob("*"), folder / "small"]:
        if path.is_file():
            path.unlink()
    later = filled(work)
    with pytest.raises(errors.ShortageError):
        asyncio.run(work.keep(folder))
    asyncio.run(work.keep(later))


def test_nothing_is_written_through_a_link_in_the_folders_place(work, tmp_path):
    async def main():
        await work.keep(folder := filled(work))
        shutil.rmtree(work.root)
        work.root.symlink_to(tmp_path)
        with pytest.raises(errors.ShortageError):
            await work.mend()
        assert list(work.damaged) == [folder]
        work.root.unlink()
        await work.mend()
        assert not work.damaged

    asyncio.run(main())
    assert not any(tmp_path.iterdir())


def test_only_the_folders_of_dead_servers_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with contextlib.closing(scratch.Scratch()) as living:
        shutil.rmtree(living.root)
        filled(living)
        shutil.copytree(living.root, tmp_path / "opserve-dead")
        (other := tmp_path / "opserve-notes").mkdir()
        scratch.remove_abandoned()
        assert set(tmp_path.iterdir()) == {living.root, other}

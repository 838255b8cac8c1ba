"""The lifecycle without sandboxes, workers or an engine. A model file is text, and "bad" fails to load."""

import asyncio
import hashlib
from pathlib import Path

from opserve.runtime.core import errors
from opserve.runtime.core.build import Build
from opserve.runtime.core.bundle import Bundle, VersionSettings
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Opened
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.lifecycle.control import ModelControl
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.settings import SettingsEditor
from opserve.runtime.lifecycle.sources.folders import FolderSource
from opserve.runtime.lifecycle.sources.store import StoreSource
from opserve.runtime.lifecycle.uploads import Uploads
from opserve.runtime.lifecycle.version import Draft
from opserve.runtime.serving.catalog import Catalog
from opserve.runtime.store.store import Store


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


class Gate:
    """Holds back whoever awaits `passed` while it is shut."""

    def __init__(self):
        self.is_shut, self.waiting = False, 0

    async def passed(self):
        self.waiting += 1
        try:
            await until(lambda: not self.is_shut)
        finally:
            self.waiting -= 1


class FakeWorkers:
    def __init__(self, name):
        self.device, self.hostings, self.gate, self.failure = Device(name), {}, Gate(), None

    async def host(self, hosting, make_room):
        await self.gate.passed()
        if self.failure:
            raise self.failure
        self.hostings[hosting.model.key] = hosting
        return Opened() if hosting.eager else None

    def drop(self, key):
        self.hostings.pop(key, None)


class FakeExecutor:
    """A shut gate stands for requests that still use a retiring version."""

    def __init__(self):
        self.catalog, self.gate = Catalog(), Gate()
        self.publish = self.catalog.put

    async def retire(self, key):
        self.catalog.remove(key)
        await self.gate.passed()


class FakeFollower:
    """Records the calls that it gets. The test answers them."""

    def __init__(self):
        self.calls = []

    def call(self, method, argument):
        self.calls.append((method.__name__, answer := asyncio.get_running_loop().create_future()))
        return answer


class TextLoader(Loader):
    async def unpack(self, file, folder):
        return (await self.collect(file, {}, folder))[0]

    async def collect(self, model, extras, folder):
        contents = {name: path.read_bytes() for name, path in {"model.onnx": model, **extras}.items()}
        (root := folder / "files").mkdir()
        for name, content in contents.items():
            (root / name).write_bytes(content)
        return Bundle(root, root / "model.onnx", hashlib.sha256(b"".join(contents.values())).hexdigest()), []

    async def _inspect(self, version):
        if version.bundle.model.read_text() == "bad":
            raise errors.InvalidError("this is no model")
        version.original = Build(str(version.bundle.model))


class Replica:
    def __init__(self, shared):
        self.store_folder, self.path = shared / "store", shared / "models"
        self.scratch, self.store, self.executor = Scratch(), Store(str(self.store_folder)), FakeExecutor()
        self.devices = [FakeWorkers("cpu:0"), FakeWorkers("cpu:1")]
        self.loader = loader = TextLoader(None, self.scratch, self.devices, self.executor.catalog, 1, 1 << 20)
        self.registry = registry = Registry(self.executor, loader)
        self.store_source = StoreSource(self.store, registry, loader, self.scratch)
        self.folder_source = FolderSource([self.path], registry, loader, self.store_source, self.scratch)
        self.uploads = Uploads(self.store, self.store_source, registry, loader, None, self.scratch)
        self.control = ModelControl(registry, self.store_source, self.folder_source)
        self.settings_editor = SettingsEditor(self.store, registry, loader)

    def close(self):
        self.scratch.close()

    async def admit(self, text, name="m", number=1):
        async with self.scratch.temporary() as folder:
            (folder / "sent").write_text(text)
            bundle = await self.loader.unpack(folder / "sent", folder)
            draft = Draft(name, number, "path", folder, bundle, VersionSettings())
            return (await self.registry.admit(draft))[0]

    async def upload(self, text, name="m", number=None):
        async with self.scratch.temporary() as folder:
            (folder / "sent").write_text(text)
            return await self.uploads.add(name, number, folder / "sent")

    def answer(self, name="m", number=None):
        """Returns the text of the file that a request would run now."""
        key = self.executor.catalog.find(name, number).model.key
        return Path(self.devices[0].hostings[key].build.path).read_text()

    def index(self):
        return [(entry.name, entry.number, entry.state, entry.reason) for entry in self.registry]

    async def holds_only_what_serves(self, sent_folders=0):
        """Waits until no key, hosting or working folder is left of any version that does not serve."""
        keys = {entry.loaded.base.key for entry in self.registry if entry.loaded}
        await until(lambda: self.registry.by_key.keys() == keys)
        await until(lambda: sum(map(Path.is_dir, self.scratch.root.iterdir())) == len(keys) + sent_folders)
        assert [set(each.hostings) for each in self.devices] == [keys, keys]

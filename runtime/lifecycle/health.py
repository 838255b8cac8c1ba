"""Whether the server can serve now, and whether only a restart would help it."""

import time
from collections.abc import Sequence

from opserve.runtime.core.errors import NotFoundError, ShortageError
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.lifecycle.devices import DeviceWorkers
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.version import Version
from opserve.runtime.serving.pipelines import missing_step

# For how long the server tries to recover by itself before it asks to be restarted.
_RECOVERY_SECONDS = 30.0


class Health:
    """Slow loads and a store that is down do not count, because a restart would cure neither."""

    def __init__(self, devices: Sequence[DeviceWorkers], registry: Registry, scratch: Scratch) -> None:
        self._devices, self._registry, self._scratch = devices, registry, scratch

    def unready_reason(self) -> str | None:
        if all(each.main.is_out for each in self._devices):
            return "no device works"
        if self._stranded_since():
            return "a model's working files were deleted, and cannot be put back yet"
        entries = list(self._registry)
        if any(entry.failure for entry in entries) and not any(entry.loaded for entry in entries):
            return "every model failed to load"
        return None

    def dead_reason(self) -> str | None:
        limit = time.monotonic() - _RECOVERY_SECONDS
        if all((since := each.main.failing_since) and since < limit for each in self._devices):
            return "no worker can be started"
        if any(since < limit for since in self._stranded_since()):
            return "a model's working files were deleted, and cannot be put back"
        return None

    def check(self, version: Version) -> None:
        """Raises if a loaded version, or a step of its pipeline, could not answer a request now."""
        if reason := missing_step(version.base, self._registry.catalog):
            raise NotFoundError(reason)
        self._check(version)
        for step in version.base.pipeline.steps if version.base.pipeline else ():
            self._check(self._registry.loaded(step.model, step.version))

    def _check(self, version: Version) -> None:
        devices = version.base.devices
        if all(each.main.is_out for each in self._devices if not devices or each.device.name in devices):
            raise ShortageError(f"no device of {version.base.title} works")
        if self._is_stranded(version):
            raise ShortageError(f"the working files of {version.base.title} cannot be put back yet")

    def _stranded_since(self) -> list[float]:
        damaged = self._scratch.damaged
        versions = self._registry.by_key.values() if damaged else ()
        return [damaged[each.folder] for each in versions if self._is_stranded(each)]

    def _is_stranded(self, version: Version) -> bool:
        """Whether the version is closed, and lacks the files to be opened from."""
        return (
            version.folder in self._scratch.damaged
            and not version.base.pipeline
            and not any(version.base.key in each.status.resident for each in self._devices)
        )

"""When a CUDA graph may be captured, and when its replays can be trusted. Nothing here touches a device."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from opserve.runtime.core.copies import SERVED_SUFFIX
from opserve.runtime.core.tensors import Array

_CHECKED_CHANGES = 2


class ReplayChecks:
    """A graph freezes whatever a kernel read on the host, which only shows when that input changes.

    So a replay is compared with a plain run until each input has changed twice. Repeats prove nothing.
    """

    def __init__(self, captured: Mapping[str, Array]) -> None:
        self._unproven = {name: (array.tobytes(), _CHECKED_CHANGES) for name, array in captured.items()}
        self._has_replayed = False

    def is_due(self, feeds: Mapping[str, Array]) -> bool:
        """Whether to check this replay. A yes is counted as a check that passed."""
        is_due, self._has_replayed = not self._has_replayed, True
        for name, (before, changes_left) in list(self._unproven.items()):
            if (now := feeds[name].tobytes()) != before:
                is_due = True
                self._unproven[name] = now, changes_left - 1
                if changes_left == 1:
                    del self._unproven[name]
        return is_due


class CaptureRecord:
    """A file beside the model marks a capture that has not ended well.

    It outlives a worker that the capture ended, so that the next worker does not try again.
    """

    def __init__(self, model: Path, device_index: int) -> None:
        self._mark = model.with_name(f"capturing-{device_index}{SERVED_SUFFIX}")

    @property
    def has_failed(self) -> bool:
        return self._mark.exists()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        with contextlib.suppress(OSError):
            self._mark.touch()
        yield
        self._mark.unlink(missing_ok=True)

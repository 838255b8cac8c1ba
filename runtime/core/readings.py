"""Snapshots of the runtime's state, from which the metrics are written."""

import msgspec

from opserve.runtime.core.messages import Opened, Status


class DeviceReading(msgspec.Struct, frozen=True):
    name: str
    is_up: bool
    restarts: int
    # The main worker's latest heartbeat.
    status: Status


class VersionReading(msgspec.Struct, frozen=True):
    """A version that serves, is loading or has failed to load."""

    name: str
    number: int
    is_ready: bool
    # By device name.
    opened: dict[str, Opened] = {}


class QueueReading(msgspec.Struct, frozen=True):
    """The requests that one HTTP process has waiting."""

    waiting_by_device: dict[str, int]
    # At 1, a device's queue refuses work.
    fill_by_device: dict[str, float]
    waiting_by_key: dict[int, int]


class BuildReading(msgspec.Struct, frozen=True):
    """A version for which a search has ended, on one device."""

    name: str
    number: int
    device: str
    tolerance: float
    # Set once a narrower build that serves has been checked.
    live_error: float | None
    # Whether the winner was withdrawn because it drifted or failed.
    is_reverted: bool

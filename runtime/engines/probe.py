"""A tiny model that a worker keeps open, to test its device and to shrink its memory arena."""

from pathlib import Path

import numpy as np
from onnxruntime.datasets import get_example

from opserve.runtime.core.device import Device
from opserve.runtime.engines.options import share_arena
from opserve.runtime.engines.session import Session, StopSignal

_FEEDS = {"x": np.zeros((3, 4, 5), np.float32)}


class Probe:
    def __init__(self, device: Device, memory_limit_bytes: int) -> None:
        """Limits the working memory of this process's runs. Raises if the device cannot run a model."""
        share_arena(memory_limit_bytes)
        self._session = Session(Path(get_example("sigmoid.onnx")), device.with_one_thread())
        self._session.run(_FEEDS)
        self.provider = self._session.provider

    def shrink_arena(self) -> None:
        """Frees the unused part of the arena that all models share, which otherwise keeps its peak size."""
        self._session.run(_FEEDS, None, StopSignal.shrinking("cpu:0"))

"""Opens a model on a worker's device, with the engine that suits the device."""

import logging
from collections.abc import Callable

from opserve.runtime.core import errors
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Hosting
from opserve.runtime.engines.engine import Engine
from opserve.runtime.engines.session import DeviceFullError
from opserve.runtime.engines.tensorrt import TensorRtEngine

log = logging.getLogger(__name__)


def engine_class(device: Device) -> type[Engine]:
    if device.kind == "tensorrt":
        return TensorRtEngine
    if device.kind != "cuda":
        return Engine
    try:
        from opserve.runtime.engines.cuda import CudaEngine
    except ImportError:
        log.warning(
            "%s runs untuned, for want of the cuda-bindings package; see opserve install-gpu", device.name
        )
        return Engine
    return CudaEngine


def open_engine(
    kind: type[Engine], hosting: Hosting, device: Device, profile: bool, put_back: Callable[[], object]
) -> Engine | errors.OpserveError:
    """`put_back` blocks while the supervisor restores the model's files."""
    result = _try_opening(kind, hosting, device, profile)
    if isinstance(result, Engine | DeviceFullError):
        return result
    # A cleaner may have deleted the files. The profiler needs a file and descriptors, which serving does not.
    put_back()
    return _try_opening(kind, hosting, device, False)


def _try_opening(
    kind: type[Engine], hosting: Hosting, device: Device, profile: bool
) -> Engine | errors.OpserveError:
    """A failure is returned without its tracebacks, which would keep the half-opened model in memory."""
    try:
        engine = kind(hosting, device, profile)
        engine.warm_up(hosting)
        return engine
    except Exception as error:
        failure = errors.as_load_failure(error)
        return type(failure)(*failure.args)

"""Opens a build with the engine that suits it and the device."""

import functools
import logging
from collections.abc import Callable

from msgspec.structs import replace

from opserve.runtime.core import errors
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Hosting
from opserve.runtime.engines.engine import Engine
from opserve.runtime.engines.failures import DeviceFullError
from opserve.runtime.engines.ort import OrtEngine
from opserve.runtime.engines.tensorrt import TENSORRT_PROVIDER, TensorRtEngine

log = logging.getLogger(__name__)

# Takes the hosting, the device, and whether to profile.
EngineFactory = Callable[[Hosting, Device, bool], Engine]


def new_engine(hosting: Hosting, device: Device, profile: bool) -> Engine:
    return _ENGINES[hosting.build.engine](device.kind)(hosting, device, profile)


@functools.cache
def _onnxruntime_engine(device_kind: str) -> EngineFactory:
    if device_kind == "tensorrt":
        return TensorRtEngine
    if device_kind != "cuda":
        return OrtEngine
    try:
        from opserve.runtime.engines.cuda import CudaEngine
    except ImportError:
        log.warning("CUDA runs untuned, for want of the cuda-bindings package; see opserve install-gpu")
        return OrtEngine
    return CudaEngine


def _tensorrt_on_cuda(hosting: Hosting, device: Device, profile: bool) -> Engine:
    card = replace(device, name=f"tensorrt:{device.index}", provider=TENSORRT_PROVIDER)
    return TensorRtEngine(hosting, card, profile)


def _openvino_engine(device_kind: str) -> EngineFactory:
    from opserve.runtime.engines.openvino_engine import OpenVinoEngine

    return OpenVinoEngine


# By `Build.engine`: a function that imports and returns that engine for a kind of device.
_ENGINES: dict[str, Callable[[str], EngineFactory]] = {
    "onnxruntime": _onnxruntime_engine,
    "tensorrt": lambda _: _tensorrt_on_cuda,
    "openvino": _openvino_engine,
}


def open_engine(
    factory: EngineFactory, hosting: Hosting, device: Device, profile: bool, put_back: Callable[[], object]
) -> Engine | errors.OpserveError:
    """Returns a warm engine, or the failure. `put_back` blocks while the supervisor restores the files."""
    result = _try_opening(factory, hosting, device, profile)
    if isinstance(result, Engine | DeviceFullError):
        return result
    # The second try covers two causes: a cleaner deleted the files, or the profiler cannot write its trace.
    put_back()
    return _try_opening(factory, hosting, device, False)


def _try_opening(
    factory: EngineFactory, hosting: Hosting, device: Device, profile: bool
) -> Engine | errors.OpserveError:
    """A failure is returned without its tracebacks, which would keep the half-opened model in memory."""
    try:
        engine = factory(hosting, device, profile)
        engine.warm_up(hosting)
        return engine
    except Exception as error:
        failure = errors.as_load_failure(error)
        return type(failure)(*failure.args)

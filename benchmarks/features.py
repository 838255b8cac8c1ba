"""What opserve's own features cost or gain: each is set against the same server without it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks.calls import WrongAnswerError, json_request
from benchmarks.contenders import (
    Contender,
    Cores,
    Measure,
    checked,
    in_process,
    manage,
    on_opserve,
    opserve_serving,
    tuned,
)
from benchmarks.workloads import IMAGE, SMALL, TEXT, Workload, noise
from opserve.runtime.layouts import conversion as layouts

INT8_TOLERANCE = 0.05
TO_NHWC = {"from": "NCHW", "to": "NHWC"}
IMAGES = Workload("identity", noise(8, 3, 224, 224), 4, "binary")


@dataclass(frozen=True)
class Feature:
    workload: Workload
    contenders: Mapping[str, Contender]
    # The profiler opens a window once a minute, so its cost shows only in one long run.
    is_long: bool = False


@contextmanager
def unbatched(workload: Workload, cores: Cores) -> Iterator[Measure]:
    with opserve_serving(workload, cores) as server:
        manage(server, "PATCH", f"/v2/models/{workload.model}/batching", json={"mode": "off"})
        yield tuned(server, workload, cores)


@contextmanager
def quantized(workload: Workload, cores: Cores) -> Iterator[Measure]:
    with opserve_serving(workload, cores, "--no-tuning") as server:
        body = {
            "requests": [json_request(inputs) for inputs in workload.inputs()],
            "tolerance": INT8_TOLERANCE,
        }
        report = manage(server, "POST", f"/v2/models/{workload.model}/quantize", json=body).json()
        if not report.get("version"):
            raise WrongAnswerError(f"no INT8 version was made: {report}")
        print(f"INT8 error reported by the server, on random images: {report['error']}\n")
        yield checked(server, workload, cores, tolerance=2 * INT8_TOLERANCE)


@contextmanager
def reformatted(workload: Workload, cores: Cores) -> Iterator[Measure]:
    # The Transpose model only supplies the expected answers.
    route = replace(workload, model="to-nhwc", path="/v2/reformat", parameters=TO_NHWC)
    with on_opserve(route, cores) as measure:
        yield measure


@contextmanager
def converted(workload: Workload, cores: Cores) -> Iterator[Measure]:
    source = workload.inputs()[0]["x"]
    convert = partial(layouts.convert, source, layouts.parse_conversion(TO_NHWC))
    np.testing.assert_array_equal(convert(), source.transpose(0, 2, 3, 1))
    yield in_process(convert, 1, cores)


@contextmanager
def copied(workload: Workload, cores: Cores) -> Iterator[Measure]:
    yield in_process(workload.inputs()[0]["x"].copy, 1, cores)


PROFILING = {"profiling on": on_opserve, "profiling off": partial(on_opserve, arguments=["--no-profiling"])}

FEATURES = {
    "batching": Feature(TEXT, {"auto": on_opserve, "off": unbatched}),
    "int8": Feature(IMAGE, {"INT8": quantized, "FP32": partial(on_opserve, arguments=["--no-tuning"])}),
    "reformat": Feature(IMAGES, {"NCHW to NHWC": reformatted, "identity model": on_opserve}),
    "reformat-in-process": Feature(IMAGES, {"NCHW to NHWC": converted, "memory copy": copied}),
    "profiling-small": Feature(SMALL, PROFILING, is_long=True),
    "profiling-text": Feature(TEXT, PROFILING, is_long=True),
}

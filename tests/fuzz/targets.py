"""atheris targets: `python -m tests.fuzz.targets NAME CORPUS -max_total_time=60`.

A parser may return, or raise one of the project's errors. Anything else is a finding.
"""

import contextlib
import gzip
import json
import math
import sys
import tempfile
import zlib
from decimal import Decimal
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["opserve", "tarfile", "zipfile"]):
    from opserve.runtime.core.errors import OpserveError
    from opserve.runtime.graphs.reading import intake, parsing
    from opserve.runtime.layouts.conversion import parse_conversion
    from opserve.runtime.runtime import RuntimeSettings
    from opserve.runtime.triton import schema
    from opserve.service.access import Need
    from opserve.service.grpc import inference
    from opserve.service.http import compression, cutouts, decoding, encoding
    from opserve.service.http.front import Front
    from opserve.service.protocol import json_text, reading
    from opserve.service.settings import Settings
    from tests.e2e.grpc import offline

import numpy as np

from tests import models
from tests.e2e.grpc.support import ask
from tests.e2e.safety.test_containment import with_external_data
from tests.e2e.safety.wire import message, tarred, zipped
from tests.harness import request

FRONT = Front(Settings(runtime=RuntimeSettings(store="unused")), None)
TENSORS = [np.float32([[1.5, np.nan]]), np.int8([1, -2]), np.array(["a,", '"']), np.array([True])]
PARAMETERS = {"from": "NCHW", "to": "NC1HWC0", "sequence_id": 1, "timeout": 5}
OUTPUTS = [{"name": "y", "parameters": {"classification": 2}}]
BODIES = [
    json.dumps(request({"x": each}, parameters=PARAMETERS, outputs=OUTPUTS)).encode() for each in TENSORS
]
BINARY = b'{"inputs":[{"name":"x","datatype":"INT8","shape":[2],"parameters":{"binary_data_size":2}}]}\0ab'
FILES = {
    "m/model.onnx": models.plus(1).SerializeToString(),
    "m/opserve.json": b'{"settings":{"example":[["x","INT8",[1],"AA=="]]}}',
}


def body(data):
    text, zero, tail = data.partition(b"\0")
    decoded = decoding.decode(text + tail, len(text) if zero and text else None, None)
    json.loads(encoding.encode(decoded, "m", 1, decoded.inputs)[0])
    parse_conversion(decoded.parameters or {})


def numbers(data):
    """Whatever is accepted must be what Python's parser reads."""
    json_text.PIECE_BYTES = reading.PIECE_BYTES = cutouts._WORTHWHILE_BYTES = 4
    decoding._LONG_BYTES = 64
    entry = b'{"inputs":[{"name":"x","datatype":"%b","shape":[2,2],"data":%b}]}'
    for datatype in (b"FP64", b"INT64", b"BYTES"):
        with contextlib.suppress(OpserveError):
            text = entry % (datatype, data)
            read = decoding.decode(text, None, None).inputs[0].array().ravel().tolist()
            if b"-NaN" not in data and b"7e7777777" not in data:
                exact = {"parse_float": Decimal} if datatype == b"INT64" else {"parse_int": float}
                given = np.array(json.loads(text, **exact)["inputs"][0]["data"], object).ravel()
                assert all(
                    a == b or (math.isnan(a) and math.isnan(b)) for a, b in zip(read, given, strict=True)
                )


def head(data):
    FRONT.recognize(data)
    host, _, origin = data.decode("latin-1").partition("\n")
    compression.reply_coding(host)
    FRONT.access.check(Need.ADMIN, {"host": host, "origin": origin})


def compressed(data):
    compression.inflate(data, "gzip" if data.startswith(b"\x1f") else "deflate", 1 << 16)


def http2(data):
    step = 1 + 8 * sum(data[-1:])
    offline.play([data[start : start + step] for start in range(0, len(data), step)])


def grpc_request(data):
    rest, raw = inference.split_raw_inputs(data)
    whole, split = (inference.parse(inference.messages.ModelInferRequest, each) for each in (data, rest))
    assert list(whole.raw_input_contents) == [*split.raw_input_contents, *raw]


@contextlib.contextmanager
def as_file(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "given").write_bytes(data)
        yield Path(folder, "given")


def upload(data):
    with as_file(data) as path:
        if model := intake.unpack(path, path.with_name("files"), 1 << 20).model:
            parsing.external_sizes(parsing.parse(model))


def config(data):
    with as_file(data) as path:
        schema.check(schema.read(path))


SEEDS = {
    body: [*BODIES, BINARY],
    numbers: [b"[[1, 2.0],[3e0,-4]]", b"[NaN,-Infinity,0.1,1]", b'[["a,","\\""],["[",""]]'],
    head: [
        message("POST", "/v2/models/m/versions/1/infer", b"x", {"Accept-Encoding": "gzip;q=0.5"})[:-1],
        b"[::1]:80\nhttp://[::1]:80",
    ],
    compressed: [gzip.compress(BODIES[0]), zlib.compress(BODIES[0])],
    http2: [offline.conversation([b"one", b"", bytes(200)])[1]],
    grpc_request: [ask("m", size=40, id="1").SerializeToString()],
    upload: [
        zipped(FILES),
        zipped(FILES, 0),
        tarred(FILES)[:3072],
        tarred(FILES, "gz"),
        with_external_data("attribute", "w"),
    ],
    config: [b'max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: [-1] } dynamic_batching {}'],
}


def main():
    program, name, corpus, *options = sys.argv
    target = next(each for each in SEEDS if each.__name__ == name)
    for index, seed in enumerate(SEEDS[target]):
        Path(corpus, f"seed-{index}").write_bytes(seed)

    def run(data):
        with contextlib.suppress(OpserveError):
            target(data)

    atheris.Setup([program, corpus, *options], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

"""One server on one repository, with a model for each thing that a config can say."""

import numpy as np
import pytest

from tests.e2e.triton.support import PLUS_TENSORS, Client, GrpcServer, ensemble, put
from tests.models import gather, identity, parse, plus

SCORES = """
    name: "scores"
    platform: "onnxruntime_onnx"
    max_batch_size: 4
    input [ { name: "x", data_type: TYPE_FP32, dims: [ 3 ] } ]
    output [ { name: "y", data_type: TYPE_FP32, dims: [ 3 ], label_filename: "animals.txt" } ]
    dynamic_batching { preferred_batch_size: [ 2, 4 ] max_queue_delay_microseconds: 100 }
    instance_group [ { count: 2, kind: KIND_CPU } ]
    parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
"""
RESHAPED = """
    max_batch_size: 8
    input [{ name: "x" data_type: TYPE_FP32 dims: [4] reshape { shape: [2, 2] } }]
    output [{ name: "y" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }]
"""
SUMMING = """
    max_batch_size: 4
    input [{ name: "x" data_type: TYPE_FP32 dims: [1] }]
    output [{ name: "y" data_type: TYPE_FP32 dims: [1] }, { name: "told" data_type: TYPE_INT64 dims: [4] }]
    sequence_batching {
        max_sequence_idle_microseconds: 60000000
        oldest { max_candidate_sequences: 4 }
        control_input [
            { name: "start" control [{ kind: CONTROL_SEQUENCE_START int32_false_true: [10, 11] }] },
            { name: "end" control [{ kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 1] }] },
            { name: "ready" control [{ kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] }] },
            { name: "id" control [{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 }] }
        ]
        state [{
            input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [1]
            initial_state { name: "first" data_type: TYPE_FP32 dims: [1] data_file: "hundred" }
        }]
    }
"""


def warm_up(data):
    inputs = f'inputs {{ key: "x" value {{ data_type: TYPE_INT64 dims: [1] {data} }} }}'
    return f"""
        max_batch_size: 4
        input [{{ name: "x" data_type: TYPE_INT64 dims: [1] reshape {{ }} }}]
        model_warmup [{{ name: "sample" batch_size: 2 {inputs} }}]
    """


def summing():
    return parse(
        """(float[N, 1] x, float[N, 1] before, int32[N, 1] start, float[N, 1] end, bool[N, 1] ready,
            uint64[N, 1] id) => (float[N, 1] y, float[N, 1] after, int64[N, 4] told) {
            after = Add(x, before)
            y = Identity(after)
            a = Cast<to = 7>(start) b = Cast<to = 7>(end) c = Cast<to = 7>(ready) d = Cast<to = 7>(id)
            told = Concat<axis = 1>(a, b, c, d)
        }"""
    )


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    three = {number: plus(number) for number in (1, 2, 3)}
    windows = b"\xef\xbb\xbf" + SCORES.replace("\n", "\r\n").encode() + b"# caf\xe9\r\n"
    put(root, "scores", identity(), windows, **{"animals.txt": "\ufeffcat\r\ndog\r\némeu\r\n"})
    put(root, "plain", plus(1))
    put(root, "text", identity("string", "[N, 1]"))
    put(root, "unbatched", identity(), PLUS_TENSORS.replace("[-1]", "[2, 2]"))
    put(root, "unconfigured", three | {"007": b"skipped", "old": b"skipped"})
    put(root, "latest", three, "max_batch_size: 8")
    put(root, "latest_two", three, "version_policy { latest { num_versions: 2 } }")
    put(root, "specific", three, "version_policy { specific { versions: [1, 3, 9] } }")
    put(root, "all", three | {4: b"junk"}, "version_policy { all {} }")
    total = """(float[N, 2, 2] x) => (float[N] y, float[N, 2, 2] z) {
        y = ReduceSum<keepdims = 0>(x, axes) z = Neg(x)
    }"""
    put(root, "reshaped", parse(total, axes=[1, 2]), RESHAPED)
    put(root, "summing", summing(), SUMMING, **{"initial_state/hundred": np.float32(100).tobytes()})
    put(root, "warmed", gather(), warm_up('input_data_file: "at"'), **{"warmup/at": np.int64(9).tobytes()})
    put(root, "cold", gather(), warm_up('input_data_file: "at"'), **{"warmup/at": np.int64(99).tobytes()})
    put(root, "for_a_gpu", plus(1), "instance_group [{ kind: KIND_GPU gpus: [0] }]")
    put(root, "a_chain", None, ensemble("b_chain", "plain"))
    put(root, "b_chain", None, ensemble("latest", "plain"))
    put(root, "no_step", None, ensemble("absent"))
    put(root, "corrupt", b"junk")
    put(root, "ragged", plus(1), 'input [{ name: "x" dims: [-1] allow_ragged_batch: true }]')
    put(root, "pytorch", None, 'platform: "pytorch_libtorch"')
    put(root, "no_labels", identity(), SCORES)
    (root / "lost+found").mkdir(mode=0)
    yield root
    (root / "lost+found").rmdir()


@pytest.fixture(scope="package")
def served(repository):
    with GrpcServer(repository) as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def client(request, served):
    made = Client(request.param, served.grpc_address if request.param == "grpc" else served.address)
    with made.real:
        yield made

"""A workload's requests as bytes, each with the answer that onnxruntime gives when called directly."""

import gzip
import json
import struct
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import grpc
import httpx
import numpy as np
import onnxruntime
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from benchmarks.models import MODELS
from benchmarks.processes import Server
from benchmarks.workloads import SEQUENCES, Encoding, Tensors, Workload

GRPC_METHOD = "/inference.GRPCInferenceService/ModelInfer"
JSON_LENGTH = "Inference-Header-Content-Length"
# As a share of the largest expected value. FP16 itself has steps of 1e-3.
TOLERANCE = 2e-3


# Made once, since reading the certificates would count in every timed check.
TLS = httpx.create_ssl_context()


class WrongAnswerError(Exception):
    pass


@dataclass(frozen=True)
class Call:
    path: str
    headers: dict[str, str]
    body: bytes
    expected: Tensors


def prepare(workload: Workload) -> list[Call]:
    calls = []
    for name, (inputs, parameters, expected) in zip(cycle(workload.called_names()), _run_directly(workload)):
        if workload.encoding == "grpc":
            calls.append(Call(GRPC_METHOD, {}, _grpc_frame(name, inputs), expected))
            continue
        headers, body = _http_body(inputs, parameters, workload.encoding)
        if workload.key:
            headers["Authorization"] = f"Bearer {workload.key}"
        calls.append(Call(workload.path or f"/v2/models/{name}/infer", headers, body, expected))
    return calls


def check(server: Server, workload: Workload, calls: list[Call], tolerance: float = TOLERANCE) -> None:
    """Sends every call, as many at once as the load will so that merged runs are checked too."""
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False, verify=TLS) as client:

        def check_one(call: Call) -> None:
            result = call_grpc(server, call) if call.path == GRPC_METHOD else call_http(client, call)
            for name, expected in call.expected.items():
                # The layout route names its one output as it likes.
                served = result.get_response()["outputs"][0]["name"] if workload.path else name
                check_output(name, result.as_numpy(served), expected, tolerance)

        with ThreadPoolExecutor(workload.connections) as threads:
            # A sequence's next request waits for its last.
            for start in range(0, len(calls), SEQUENCES):
                list(threads.map(check_one, calls[start : start + SEQUENCES]))


def json_request(inputs: Tensors, nested: bool = False) -> dict[str, Any]:
    return {
        "inputs": [
            {**_describe(name, array), "data": (array if nested else array.ravel()).tolist()}
            for name, array in inputs.items()
        ]
    }


def call_grpc(server: Server, call: Call) -> tritonclient.grpc.InferResult:
    with grpc.insecure_channel(server.grpc_address) as channel:
        infer = channel.unary_unary(call.path, response_deserializer=ModelInferResponse.FromString)
        try:
            return tritonclient.grpc.InferResult(infer(call.body[5:], timeout=120))
        except grpc.RpcError as error:
            raise WrongAnswerError(error.details()) from error


def _run_directly(workload: Workload) -> Iterator[tuple[Tensors, dict[str, Any], Tensors]]:
    session = onnxruntime.InferenceSession(MODELS[workload.model]())
    first_step = workload.first_step and onnxruntime.InferenceSession(MODELS[workload.first_step]())
    names = [output.name for output in session.get_outputs()]
    initial = {
        tensor.name: np.zeros([1, *tensor.shape[1:]], np.float32)
        for tensor in session.get_inputs()
        if tensor.name in workload.state
    }
    states: dict[int, Tensors] = {}
    for index, inputs in enumerate(workload.inputs()):
        sequence = index % SEQUENCES + 1
        feeds = (
            {"x": first_step.run(None, inputs)[0]} if first_step else inputs | states.get(sequence, initial)
        )
        outputs = dict(zip(names, session.run(names, feeds), strict=True))
        states[sequence] = {name: outputs.pop(output) for name, output in workload.state.items()}
        parameters = dict(workload.parameters)
        if workload.state:
            is_last = index >= workload.distinct_requests - SEQUENCES
            parameters |= {
                "sequence_id": sequence,
                "sequence_start": index < SEQUENCES,
                "sequence_end": is_last,
            }
        yield inputs, parameters, outputs


def _describe(name: str, array: np.ndarray) -> dict[str, Any]:
    return {"name": name, "shape": array.shape, "datatype": np_to_triton_dtype(array.dtype)}


def _raw(array: np.ndarray) -> bytes:
    return serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()


def _http_body(
    inputs: Tensors, parameters: Mapping[str, Any], encoding: Encoding
) -> tuple[dict[str, str], bytes]:
    if encoding == "binary":
        raw = {name: _raw(array) for name, array in inputs.items()}
        tensors = [
            {**_describe(name, array), "parameters": {"binary_data_size": len(raw[name])}}
            for name, array in inputs.items()
        ]
        head = json.dumps(
            {"inputs": tensors, "parameters": {**parameters, "binary_data_output": True}}
        ).encode()
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
        return headers, b"".join([head, *raw.values()])
    request = json_request(inputs, nested=encoding == "nested") | (
        {"parameters": parameters} if parameters else {}
    )
    headers, body = {"Content-Type": "application/json"}, json.dumps(request).encode()
    if encoding == "gzip":
        return headers | {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}, gzip.compress(body)
    return headers, body


def _grpc_frame(model: str, inputs: Tensors) -> bytes:
    message = ModelInferRequest(
        model_name=model,
        inputs=[_describe(name, array) for name, array in inputs.items()],
        raw_input_contents=map(_raw, inputs.values()),
    ).SerializeToString()
    return struct.pack(">?I", False, len(message)) + message


def call_http(client: httpx.Client, call: Call) -> tritonclient.http.InferResult:
    reply = client.post(call.path, headers={"Accept-Encoding": "identity", **call.headers}, content=call.body)
    if reply.status_code != 200:
        raise WrongAnswerError(f"{reply.status_code} {reply.text[:200]}")
    return tritonclient.http.InferResult.from_response_body(
        reply.content, header_length=reply.headers.get(JSON_LENGTH)
    )


def check_output(
    name: str, actual: np.ndarray | None, expected: np.ndarray, tolerance: float = TOLERANCE
) -> None:
    if actual is None or actual.shape != expected.shape:
        raise WrongAnswerError(f"output {name} is missing or not of shape {expected.shape}")
    if expected.dtype.kind == "f":
        right = np.allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    else:
        right = _raw(actual) == _raw(expected)
    if not right:
        raise WrongAnswerError(f"output {name} differs from onnxruntime's")

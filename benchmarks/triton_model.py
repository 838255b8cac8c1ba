"""Runs inside Triton's Python backend: one onnxruntime call for each batch that Triton forms."""

import json
import os
import sys
from pathlib import Path

# The backend's embedded interpreter does not read this variable itself.
sys.path.insert(0, os.environ["PYTHONPATH"])

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        model = Path(__file__).with_name("model.onnx")
        self.session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.inputs = [tensor["name"] for tensor in config["input"]]
        self.outputs = [tensor["name"] for tensor in config["output"]]
        self.strings = [tensor["name"] for tensor in config["input"] if tensor["data_type"] == "TYPE_STRING"]
        # The Python backend has no implicit state, so the model keeps it.
        self.fed_back = {name: value["string_value"] for name, value in config["parameters"].items()}
        self.fetched = self.outputs + list(self.fed_back.values())
        self.initial = [
            np.zeros([1, *tensor.shape[1:]], np.float32)
            for name in self.fed_back
            for tensor in self.session.get_inputs()
            if tensor.name == name
        ]
        self.sequences = {}

    def execute(self, requests):
        columns = {
            name: [backend.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
            for name in self.inputs
        }
        if self.fed_back:
            columns.update(zip(self.fed_back, zip(*map(self.recall, requests), strict=True), strict=True))
        alone = len(requests) == 1
        feeds = {name: parts[0] if alone else np.concatenate(parts) for name, parts in columns.items()}
        for name in self.strings:
            feeds[name] = np.frompyfunc(bytes.decode, 1, 1)(feeds[name])
        results = self.session.run(self.fetched, feeds)
        if self.strings:
            results = [np.frompyfunc(str.encode, 1, 1)(r) if r.dtype == object else r for r in results]

        responses, start = [], 0
        for request, rows in zip(requests, columns[self.inputs[0]], strict=True):
            end = start + len(rows)
            own = results if alone else [result[start:end] for result in results]
            responses.append(backend.InferenceResponse(list(map(backend.Tensor, self.outputs, own))))
            if self.fed_back:
                self.sequences[request.correlation_id()] = own[len(self.outputs) :]
            start = end
        return responses

    def recall(self, request):
        if request.flags() & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            return self.initial
        return self.sequences[request.correlation_id()]

"""What one writes without an inference server: FastAPI, onnxruntime on CUDA, one request at a time.

It speaks the binary protocol, so that JSON does not count against it.
"""

import json
import os

import numpy as np
import onnxruntime
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

LENGTH = "Inference-Header-Content-Length"
DTYPES = {"FP32": np.float32, "INT64": np.int64}

onnxruntime.preload_dlls()
session = onnxruntime.InferenceSession(
    os.environ["MODEL"], providers=[("CUDAExecutionProvider", {"use_tf32": 0})]
)
app = FastAPI()


@app.post("/v2/models/{name}/infer")
async def infer(name: str, request: Request) -> Response:
    body, start, feeds = await request.body(), int(request.headers[LENGTH]), {}
    for each in json.loads(body[:start])["inputs"]:
        feeds[each["name"]] = np.ndarray(each["shape"], DTYPES[each["datatype"]], body, start)
        start += each["parameters"]["binary_data_size"]
    arrays = await run_in_threadpool(session.run, None, feeds)
    outputs = [
        {
            "name": spec.name,
            "datatype": "FP32",
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for spec, array in zip(session.get_outputs(), arrays, strict=True)
    ]
    head = json.dumps({"model_name": name, "outputs": outputs}).encode()
    return Response(
        b"".join([head, *(array.tobytes() for array in arrays)]), headers={LENGTH: str(len(head))}
    )

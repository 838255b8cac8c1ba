"""Calls a server through KServe's own clients, and prints what they return. Runs in KServe's environment."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


def requests():
    for binary in (False, True):
        for model, datatype, array in [
            ("plain", "FP32", np.float32([[1, 2], [3, 4]])),
            ("text", "BYTES", np.array([["日本語"], ["a"]], object)),
        ]:
            tensor = InferInput("x", list(array.shape), datatype)
            tensor.set_data_from_numpy(array, binary_data=binary)
            yield InferRequest(model, [tensor], request_id="asked")


def summary(reply):
    (output,) = reply.outputs
    values = [
        each.decode() if isinstance(each, bytes) else each for each in output.as_numpy().ravel().tolist()
    ]
    return [reply.id, reply.model_name, output.name, list(output.shape), values]


async def main(url, grpc_address):
    rest, grpc = InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(grpc_address)
    over_rest = {
        "health": [await rest.is_server_live(url), await rest.is_server_ready(url)],
        "ready": [await rest.is_model_ready(url, name) for name in ("plain", "corrupt")],
        "replies": [summary(await rest.infer(url, each, each.model_name)) for each in requests()],
    }
    over_grpc = {
        "health": [await grpc.is_server_live(), await grpc.is_server_ready()],
        "ready": [await grpc.is_model_ready(name) for name in ("plain", "corrupt")],
        "replies": [summary(await grpc.infer(each)) for each in requests()],
    }
    await rest.close()
    await grpc.close()
    print(json.dumps([over_rest, over_grpc]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

"""Lays out Triton repositories, and gives tritonclient's two transports one face."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from tests.harness import Server, arrays, eventually, free_port
from tests.models import parse

ZERO = {"x": np.zeros((1, 1), np.float32)}
PLUS_TENSORS = """
    input [{ name: "x" data_type: TYPE_FP32 dims: [-1] }]
    output [{ name: "y" data_type: TYPE_FP32 dims: [-1] }]
"""


class GrpcServer(Server):
    def __init__(self, *options, **more):
        port = free_port()
        super().__init__(*options, "--grpc-port", port, **more)
        self.grpc_address = f"127.0.0.1:{port}"


class Client:
    """All else goes to the real client, which is asked for dictionaries where it would give messages."""

    def __init__(self, transport, address):
        self.is_grpc = transport == "grpc"
        self.module = tritonclient.grpc if self.is_grpc else tritonclient.http
        self.real = self.module.InferenceServerClient(address)

    def __getattr__(self, method):
        more = {"as_json": True} if self.is_grpc and method.startswith("get_") else {}
        return lambda *arguments, **options: getattr(self.real, method)(*arguments, **options, **more)

    def inputs(self, given):
        made = []
        for name, array in given.items():
            made.append(self.module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
            made[-1].set_data_from_numpy(array)
        return made

    def call(self, model, given, **options):
        return self.real.infer(model, self.inputs(given), **options)

    def index(self):
        listed = self.get_model_repository_index()
        return listed["models"] if self.is_grpc else listed

    def config(self, model):
        described = self.get_model_config(model)
        return described["config"] if self.is_grpc else described


def put(repository, name, versions, config=None, **files):
    """`versions` is a model, or a dictionary of them by number; None leaves a version's folder empty."""
    folder = repository / name
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        files["config.pbtxt"] = config
    for number, model in (versions if isinstance(versions, dict) else {1: versions}).items():
        (folder / str(number)).mkdir(exist_ok=True)
        if model is not None:
            files[f"{number}/model.onnx"] = model if isinstance(model, bytes) else model.SerializeToString()
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def ensemble(*models):
    """The config of a chain of models that each turn x into y."""
    names = ["x", *(f"between{index}" for index in range(1, len(models))), "y"]
    steps = ", ".join(
        f'{{ model_name: "{model}" model_version: -1 input_map {{ key: "x" value: "{read}" }} '
        f'output_map {{ key: "y" value: "{written}" }} }}'
        for model, read, written in zip(models, names, names[1:], strict=False)
    )
    return f'platform: "ensemble" max_batch_size: 8 {PLUS_TENSORS} ensemble_scheduling {{ step [{steps}] }}'


def save_with_external_data(amount, path):
    """Answers `amount` for ZERO, from the last value of weights.bin beside it."""
    model = parse(
        "(float[N, M] x) => (float[N, M] y) { last = Gather(table, at) y = Add(x, last) }",
        table=np.full(4096, amount, np.float32),
        at=np.int64(-1),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=1024)
    return path


def amount(server, name):
    """What a model that adds a constant answers for ZERO; None while it is not ready."""
    if server.status(f"/v2/models/{name}/ready") == 200:
        reply = server.call(name, ZERO)
        return arrays(reply)["y"].item() if reply.status_code != 404 else None


def entries(server, name):
    listed = server.post("/v2/repository/index").json()
    return {int(each["version"]): each for each in listed if each["name"] == name}


def reason(server, name):
    return " ".join(each.get("reason", "") for each in entries(server, name).values()).strip()


@contextlib.contextmanager
def traffic(server, name, callers=2):
    """Keeps calling a model over HTTP and gRPC. Yields the (version, amount) pairs; a failure is raised."""
    seen, stop = [], threading.Event()

    def over_http():
        while not stop.is_set():
            reply = server.call(name, ZERO)
            value = arrays(reply)["y"].item()
            seen.append((int(reply.json()["model_version"]), value))

    def over_grpc():
        client = Client("grpc", server.grpc_address)
        with client.real:
            while not stop.is_set():
                result = client.call(name, ZERO)
                seen.append((int(result.get_response().model_version), result.as_numpy("y").item()))

    with ThreadPoolExecutor(2 * callers) as pool:
        running = [pool.submit(each) for each in (over_http, over_grpc) * callers]
        try:
            eventually(lambda: seen)
            yield seen
        finally:
            stop.set()
            for each in running:
                each.result()

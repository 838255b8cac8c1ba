"""Triton with its Python backend, as NVIDIA packages it in nvidia-pytriton, serving ONNX models."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import np_to_triton_dtype

from benchmarks.assets import cached
from benchmarks.processes import Server, answers, free_ports, pinned, running

PACKAGE = "nvidia-pytriton==0.7.0"  # Triton 2.51
PYTHON = sysconfig.get_python_version()
MAX_BATCH_ROWS = 256


def environment() -> Path:
    """A folder of packages apart from ours: Triton's stub needs numpy 1, and gets our onnxruntime release."""
    engine = f"onnxruntime=={version('onnxruntime')}"

    def install(folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        subprocess.run([*pip, PACKAGE, "numpy<2", engine], check=True)
        server = folder / "pytriton/tritonserver"
        shutil.copy(
            server / f"python_backend_stubs/{PYTHON}/triton_python_backend_stub", server / "backends/python"
        )

    return cached(f"{PACKAGE}-{engine}-python{PYTHON}".replace("==", "-"), install)


@contextmanager
def triton(repository: Path, *arguments: str, cores: Sequence[int] = ()) -> Iterator[Server]:
    """Serves a model repository over HTTP and gRPC. Fill it with `add_model` and `add_ensemble`."""
    packages = environment()
    home = packages / "pytriton/tritonserver"
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    command = [
        home / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={home / 'backends'}",
        "--disable-auto-complete-config",
        "--allow-gpu-metrics=false",
        "--exit-timeout-secs=10",
        "--log-info=false",
        *(f"--{service}-address=127.0.0.1" for service in ports),
        *(f"--{service}-port={port}" for service, port in ports.items()),
        *arguments,
    ]
    env = {
        "LD_LIBRARY_PATH": f"{packages / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}",
        # The embedded interpreter finds its standard library through the first python3 on the path.
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(packages),
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    url, grpc, metrics = (f"127.0.0.1:{port}" for port in ports.values())
    with running(pinned(command, cores), answers(f"http://{url}/v2/health/ready"), env=env) as process:
        yield Server(f"http://{url}", grpc, f"http://{metrics}/metrics", process.pid)


def add_model(
    repository: Path, name: str, model: Path, *, state: Mapping[str, str] | None = None, **overrides: Any
) -> None:
    """Adds an ONNX model whose tensors all lead with a batch axis, with dynamic batching on.

    `state` maps inputs to the outputs that feed them within a sequence. `overrides` are ModelConfig fields.
    """
    state = state or {}
    config = {"backend": "python", **_signature(model, hidden={*state, *state.values()})}
    if state:
        config["parameters"] = {name: {"string_value": output} for name, output in state.items()}
        config["sequence_batching"] = {"oldest": {"max_candidate_sequences": MAX_BATCH_ROWS}}
    else:
        config["dynamic_batching"] = {}
    config["instance_group"] = [{"kind": "KIND_CPU", "count": 1}]
    folder = _write_config(repository, name, config | overrides)
    shutil.copyfile(model, folder / "model.onnx")
    shutil.copyfile(Path(__file__).with_name("triton_model.py"), folder / "model.py")


def add_ensemble(repository: Path, name: str, steps: Sequence[Mapping[str, Any]], like: Path) -> None:
    """Adds an ensemble with the inputs and outputs of the model `like`; `steps` are an opserve pipeline's."""
    scheduled = [
        {
            "model_name": step["model"],
            "model_version": -1,
            "input_map": step["inputs"],
            "output_map": step["outputs"],
        }
        for step in steps
    ]
    config = {"platform": "ensemble", **_signature(like, set()), "ensemble_scheduling": {"step": scheduled}}
    _write_config(repository, name, config)


def _signature(model: Path, hidden: set[str]) -> dict[str, Any]:
    def describe(value: onnx.ValueInfoProto) -> dict[str, Any]:
        tensor = value.type.tensor_type
        datatype = np_to_triton_dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        dims = [axis.dim_value or -1 for axis in tensor.shape.dim[1:]]
        return {"name": value.name, "data_type": f"TYPE_{datatype.replace('BYTES', 'STRING')}", "dims": dims}

    graph = onnx.load(model).graph
    return {
        "max_batch_size": MAX_BATCH_ROWS,
        "input": [describe(value) for value in graph.input if value.name not in hidden],
        "output": [describe(value) for value in graph.output if value.name not in hidden],
    }


def _write_config(repository: Path, name: str, config: dict[str, Any]) -> Path:
    folder = repository / name / "1"
    folder.mkdir(parents=True)
    message = json_format.ParseDict({"name": name, **config}, ModelConfig())
    (repository / name / "config.pbtxt").write_text(text_format.MessageToString(message))
    return folder

"""Texts and pictures as callers hold them: embeddings against Infinity, and JPEGs against tensors."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
from PIL import Image

from benchmarks import assets, calls, hub_models, load, photographs, processes
from benchmarks.calls import Call, WrongAnswerError
from benchmarks.compare import Plan, compare, is_clean, table
from benchmarks.contenders import Cores, Measure, checked, search
from benchmarks.infinity import infinity
from benchmarks.passages import pick, sentences, tensors_of, tokenizer_of
from benchmarks.processes import Server
from benchmarks.workloads import Tensors, Workload

INFINITY, TENSORS = "Infinity", "binary tensors"
_PHOTOGRAPH_SIZE = 640, 427
_QUERY_WORDS = 6


def _query(random: np.random.Generator) -> Tensors:
    return {"input": np.array([" ".join(pick(sentences(), 1, random)[0].split()[:_QUERY_WORDS])])}


def _sentences(random: np.random.Generator) -> Tensors:
    return {"input": np.array(pick(sentences(), 32, random))}


EMBEDDINGS = {
    "query": Workload("minilm", _query, 1, target=2.5, distinct_requests=64),
    "queries": Workload("minilm", _query, 32, target=2.0, distinct_requests=64),
    "sentences": Workload("minilm", _sentences, 2, target=2.0, distinct_requests=8),
}
PICTURES = {
    "jpeg": Workload("resnet50", partial(photographs.photograph, "pixel_values"), 4, "binary", 0.8, 8),
}


def against_infinity(workloads: Iterable[tuple[str, Workload]], plan: Plan) -> bool:
    """Each server is started once for all the workloads. Servers and load share every core."""
    if not (chosen := dict(workloads)):
        return True
    every_core = sorted({*plan.cores.server, *plan.cores.load})
    plan = replace(plan, cores=Cores(every_core, every_core))
    files = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt"
    folder = hub_models.folder_of(assets.MINILM, assets.minilm(), *files)
    with ExitStack() as started:
        ours = started.enter_context(processes.opserve(folder, "--pooling", "mean", cores=every_core))
        theirs = started.enter_context(infinity(folder, every_core))
        contenders = {
            "opserve": partial(_embedding, ours, "/v1/embeddings", folder),
            INFINITY: partial(_embedding, theirs, "/embeddings", folder),
        }
        with contenders["opserve"](EMBEDDINGS["sentences"], plan.cores):
            search(ours, folder.name)
        rows = {label: (each, compare(each, contenders, plan)) for label, each in chosen.items()}
    print(
        f"Servers and load on cores {every_core}.\n\n{table(list(contenders), rows, INFINITY)}\n", flush=True
    )
    return all(is_clean(outcomes["opserve"]) for _, outcomes in rows.values())


def against_tensors(workloads: Iterable[tuple[str, Workload]], plan: Plan) -> bool:
    """One server takes both kinds of request, so both run on the same build."""
    clean = True
    for label, workload in workloads:
        folder = hub_models.folder_of(hub_models.RESNET50, hub_models.resnet50(), "preprocessor_config.json")
        tensors = replace(workload, path=f"/v2/models/{folder.name}/infer")
        with processes.opserve(folder, cores=plan.cores.server) as server:
            checked(server, tensors, plan.cores)(1)
            search(server, folder.name)
            contenders = {
                "JPEG": partial(_jpegs, server, folder),
                TENSORS: lambda _, cores, on=(server, tensors): nullcontext(checked(*on, cores)),
            }
            outcomes = compare(workload, contenders, plan)
        print(table(list(contenders), {label: (workload, outcomes)}, TENSORS), end="\n\n", flush=True)
        clean &= all(map(is_clean, outcomes.values()))
    return clean


@contextmanager
def _embedding(
    server: Server, path: str, folder: Path, workload: Workload, cores: Cores
) -> Iterator[Measure]:
    """Vectors are compared at unit length, because a server may or may not normalize them."""
    session, prepared = onnxruntime.InferenceSession(folder / "model.onnx"), []
    for request in workload.inputs():
        texts = request["input"].tolist()
        tokens = tensors_of(tokenizer_of(assets.MINILM).encode_batch(texts))
        sums = (session.run(None, tokens)[0] * tokens["attention_mask"][..., None]).sum(1)
        body = json.dumps({"model": folder.name, "input": texts}).encode()
        prepared.append(Call(path, {"Content-Type": "application/json"}, body, {"vectors": _unit(sums)}))
    _check(server, prepared, lambda reply: _unit(np.array([each["embedding"] for each in reply["data"]])))
    yield partial(load.wrk, server, prepared, workload.connections, cores.load)


@contextmanager
def _jpegs(server: Server, folder: Path, workload: Workload, cores: Cores) -> Iterator[Measure]:
    session, random, prepared = (
        onnxruntime.InferenceSession(folder / "model.onnx"),
        np.random.default_rng(1),
        [],
    )
    for _ in range(workload.distinct_requests):
        photographs.crop(random, _PHOTOGRAPH_SIZE).save(file := io.BytesIO(), "JPEG", quality=90)
        # As ResNet-50's processor does: scale the shorter side to 256, and take the 224 in the centre.
        centre = Image.open(file).resize((383, 256), Image.Resampling.BICUBIC).crop((79, 16, 303, 240))
        expected = {"logits": session.run(None, {"pixel_values": photographs.pixels_of(centre)})[0]}
        path = f"/v1/models/{folder.name}:predict"
        prepared.append(Call(path, {"Content-Type": "image/jpeg"}, file.getvalue(), expected))
    _check(server, prepared, lambda reply: np.array(reply["predictions"]))
    yield partial(load.wrk, server, prepared, workload.connections, cores.load)


def _check(server: Server, prepared: list[Call], read: Callable[[dict], np.ndarray]) -> None:
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False, verify=calls.TLS) as client:
        for call in prepared:
            reply = client.post(call.path, headers=call.headers, content=call.body)
            if reply.status_code != 200:
                raise WrongAnswerError(f"{reply.status_code} {reply.text[:200]}")
            for name, expected in call.expected.items():
                calls.check_output(name, read(reply.json()), expected)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

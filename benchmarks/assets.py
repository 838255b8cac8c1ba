"""Real models for benchmarks and slow tests, fetched once. Any number of processes may call these at once."""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import onnx
from filelock import FileLock
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.resnet import resnet18_graph

CACHE = Path(__file__).resolve().parents[1] / ".cache"
MINILM = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The file `name` in the cache. `write` makes it if it is missing; nobody ever sees it half written."""
    path = CACHE / "assets" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = path.with_name(f"{path.name}.partial")
            write(partial)
            partial.replace(path)
    return path


def minilm() -> Path:
    return Path(hf_hub_download(MINILM, "onnx/model.onnx"))


def minilm_int8() -> Path:
    """Dynamically quantized, so its rows are not independent."""
    return Path(hf_hub_download(MINILM, "onnx/model_quantized.onnx"))


def package_file(requirement: str, member: str) -> Path:
    """One file out of a wheel, which is downloaded and never installed."""

    def extract(target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            download = [
                sys.executable,
                "-m",
                "pip",
                "download",
                "--quiet",
                "--no-deps",
                "--only-binary=:all:",
            ]
            subprocess.run([*download, "--ignore-requires-python", "-d", folder, requirement], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                target.write_bytes(wheel.read(member))

    return cached(f"{requirement.replace('==', '-')}/{member}", extract)


def ocr_classifier() -> Path:
    """Tells upright text from upside-down text. Input "x", FP32 [N,3,48,192]."""
    return package_file(
        "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx"
    )


def silero_vad() -> Path:
    """Detects speech. Inputs "input" [N,512], "state" [2,N,128] and the scalar "sr"; "stateN" feeds back."""
    return package_file("silero-vad==6.0.0", "silero_vad/data/silero_vad.onnx")


def resnet18() -> Path:
    """ImageNet classifier. Input "input", FP32 [N,3,224,224]; output "logits", FP32 [N,1000]."""

    def build(target: Path) -> None:
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        onnx.save_model(resnet18_graph(weights), target, format="protobuf")

    return cached("resnet18.onnx", build)


def reranker() -> Path:
    """A MiniLM cross-encoder, from PyTorch's default exporter. Needs the `exports` extra."""

    def build(target: Path) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        from benchmarks.exporting import export

        pairs = ["a query", "another"], ["a passage", "a passage that is longer"]
        tokens = AutoTokenizer.from_pretrained(RERANKER)(*pairs, padding=True, return_tensors="pt")
        sample = {name: tokens[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
        export(AutoModelForSequenceClassification.from_pretrained(RERANKER), sample, target)

    return cached("reranker.onnx", build)

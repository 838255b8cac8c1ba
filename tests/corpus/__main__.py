"""python -m tests.corpus FOLDER: writes every model of the corpus. Needs the `exports` extra."""

import sys
from pathlib import Path

import onnx
import torch

from benchmarks.exporting import export
from tests.corpus.classical import CLASSICAL
from tests.corpus.networks import NETWORKS

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
torch.set_num_threads(1)
for name, build in CLASSICAL.items():
    onnx.save(build(), folder / f"{name}.onnx")
for name, network in NETWORKS.items():
    for exporter in ("dynamo", "traced"):
        torch.manual_seed(0)
        export(network.build(), network.sample(), folder / f"{name}.{exporter}.onnx", exporter == "dynamo")

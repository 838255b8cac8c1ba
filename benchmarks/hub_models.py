"""Models of the Hugging Face hub, exported with PyTorch's default exporter. Needs the `exports` extra."""

import shutil
from pathlib import Path
from typing import Literal

from huggingface_hub import hf_hub_download

from benchmarks.assets import cached

Kind = Literal["text-embedder", "text-classifier", "image-embedder", "image-classifier"]

RESNET50 = "microsoft/resnet-50"
# The candidate builds were not tuned to these models. Each has a short name, a repository and a kind.
UNSEEN: dict[str, tuple[str, Kind]] = {
    "e5-small": ("intfloat/e5-small-v2", "text-embedder"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "text-embedder"),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classifier"),
    "dinov2": ("facebook/dinov2-small", "image-embedder"),
    "vit": ("google/vit-base-patch16-224", "image-classifier"),
}


def exported(repository: str, kind: Kind) -> Path:
    """An embedder's one output is its pooled vector, and a classifier's its logits."""
    return cached(f"{repository.replace('/', '--')}.onnx", lambda target: _export(repository, kind, target))


def resnet50() -> Path:
    """Input "pixel_values", FP32 [N,3,224,224]."""
    return exported(RESNET50, "image-classifier")


def folder_of(repository: str, model: Path, *files: str) -> Path:
    """A folder as an exporter leaves it: `model` beside these files of the repository."""

    def fill(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        shutil.copyfile(model, folder / "model.onnx")
        for name in ("config.json", *files):
            shutil.copyfile(hf_hub_download(repository, name), folder / name)

    return cached(f"folders/{repository.rpartition('/')[2]}", fill)


def _export(repository: str, kind: Kind, target: Path) -> None:
    import torch
    import transformers

    from benchmarks.exporting import export

    loaders = {
        "text-classifier": transformers.AutoModelForSequenceClassification,
        "image-classifier": transformers.AutoModelForImageClassification,
    }

    class OneOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = loaders.get(kind, transformers.AutoModel).from_pretrained(repository)

        def forward(self, first: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
            if mask is None:
                outputs = self.model(first)
                return outputs.pooler_output if kind == "image-embedder" else outputs.logits
            outputs = self.model(first, attention_mask=mask)
            if kind == "text-classifier":
                return outputs.logits
            weights = mask.unsqueeze(-1).float()
            return (outputs.last_hidden_state * weights).sum(1) / weights.sum(1)

    if kind.startswith("text"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
        tokens = tokenizer(["a text", "a text that is longer"], padding=True, return_tensors="pt")
        sample = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    else:
        sample = {"pixel_values": torch.zeros(2, 3, 224, 224)}
    export(OneOutput(), sample, target)

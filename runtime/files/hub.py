"""Hugging Face folders: which folders are one, and which of their files describe the model."""

import os
from pathlib import Path

from opserve.runtime.core.errors import InvalidError

MODEL_CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
IMAGE_CONFIG = "preprocessor_config.json"
MODULES = "modules.json"
POOLING_CONFIG = "1_Pooling/config.json"
ENCODER_CONFIG = "sentence_bert_config.json"
PROMPTS_CONFIG = "config_sentence_transformers.json"
ASSETS = (
    *(MODEL_CONFIG, TOKENIZER, TOKENIZER_CONFIG, IMAGE_CONFIG),
    *(MODULES, POOLING_CONFIG, ENCODER_CONFIG, PROMPTS_CONFIG),
)
# The working copy of a model from a PATH keeps its assets in this folder. They are no part of its digest,
# under which its settings are stored.
COPIED_ASSETS = "opserve-assets"
# The places of the full-precision export, in order of preference.
MODEL_FILES = ("model.onnx", "onnx/model.onnx")


def is_hub_folder(folder: Path) -> bool:
    return os.path.isfile(folder / MODEL_CONFIG) and any(
        os.path.isfile(folder / name) for name in (TOKENIZER, IMAGE_CONFIG)
    )


def usual_model(folder: Path) -> Path | None:
    """Returns the full-precision export of a Hugging Face folder, if it has the usual name."""
    files = (folder / name for name in MODEL_FILES)
    return next(filter(os.path.isfile, files), None) if is_hub_folder(folder) else None


def assets_in(root: Path) -> dict[str, Path]:
    """Returns the assets of a folder or a working copy, by their names in a Hugging Face folder."""
    folder = next(filter(is_hub_folder, (root / COPIED_ASSETS, root)), None)
    return {name: folder / name for name in ASSETS if folder and os.path.isfile(folder / name)}


def has_tokenizer(model: Path) -> bool:
    """Whether a model's working copy has a tokenizer, beside the model or one folder up."""
    return any(TOKENIZER in assets_in(folder) for folder in model.parents[:2])


def fetched(path: Path) -> Path:
    """Downloads hf://ORG/NAME and returns its folder. Any other path is returned as it is."""
    if path.parts[:1] != ("hf:",):
        return path
    import platformdirs
    from huggingface_hub import snapshot_download

    repository = "/".join(path.parts[1:])
    folder = platformdirs.user_cache_path("opserve") / "hub" / repository
    # The patterns of the model also match the files of external data.
    patterns = [*ASSETS, *(f"{name}*" for name in MODEL_FILES)]
    try:
        snapshot_download(repository, local_dir=folder, allow_patterns=patterns)
    except Exception as error:
        raise InvalidError(f"hf://{repository} cannot be downloaded: {error}") from None
    if not usual_model(folder):
        raise InvalidError(
            f"hf://{repository} needs a {MODEL_CONFIG}, a {TOKENIZER} or {IMAGE_CONFIG}, and "
            f"{' or '.join(MODEL_FILES)}; export the model to ONNX, and serve that folder"
        )
    return folder

"""A version's task: how texts and images become its inputs, and what its outputs mean."""

from typing import Annotated, Any, Literal

import msgspec

Pooling = Literal["mean", "cls", "last", "max"]
TaskKind = Literal["embedding", "rerank", "text-classification", "image", "tensors"]

# Begins the name of each hidden output that pools the vectors of a text's tokens.
POOLED = "opserve.pooled."
# In a version's task settings, this key holds the values that were set on an earlier version.
INHERITED = "inherited"


class TaskSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The values that users can set. None leaves a value to the model's files."""

    pooling: Pooling | None = None
    normalize: bool | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None = None
    truncate: bool | None = None
    prompt: str | None = None
    # The fields of a preprocessor_config.json.
    image: dict[str, Any] | None = None


class TextAssets(msgspec.Struct, frozen=True, kw_only=True):
    """What an HTTP process needs in order to turn texts into a model's inputs."""

    # The tokenizer.json in the version's working copy.
    tokenizer: str
    lowercase: bool = False
    cuts_left: bool = False
    # The most tokens that the graph can take, if that is known.
    capacity: int | None = None
    # False where the model was trained to leave its prompt out of the pooling.
    pools_prompt: bool = True


class Task(TaskSettings, frozen=True, kw_only=True):
    """The values in effect, with what the model's files say about them."""

    kind: TaskKind = "tensors"
    # For each value in effect: the file, option or setting that it came from.
    sources: dict[str, str] = {}
    text: TextAssets | None = None
    # The output with a classifier's logits, or with embeddings that the model's own graph has pooled.
    output: str | None = None
    # How a classifier's logits become scores, if its config.json tells.
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    # Why texts cannot be answered, although the model has a tokenizer.
    problem: str = ""


def pooled_output(pooling: str, normalize: bool) -> str:
    return f"{POOLED}{pooling}{'.normalized' if normalize else ''}"


def inheritable_task(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns task settings for a new version. They apply only where that version's files say nothing."""
    own = {field: value for field, value in settings.items() if field != INHERITED}
    return {INHERITED: settings.get(INHERITED, {}) | own} if settings else {}

"""A version's task: how texts and images become its inputs, and what its outputs mean."""

import contextlib
from typing import Annotated, Any, Literal

import msgspec

from opserve.runtime.core.errors import InvalidError

Pooling = Literal["mean", "cls", "last", "max"]
TaskKind = Literal["embedding", "rerank", "text-classification", "image", "tensors"]

# The inputs that a tokenizer can fill.
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# Begins the name of each hidden output that pools the vectors of a text's tokens.
POOLED = "opserve.pooled."
# In a version's task settings, this key holds the values that were set on an earlier version.
INHERITED = "inherited"
# The sources of values that no file of the model states.
DEFAULT, POOLING_OPTION, GRAPH = "default", "--pooling", "the graph"
NO_TOKENIZER = "it came without a tokenizer.json and a config.json"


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
    # The output with a classifier's logits, if its config.json shows it to be one.
    output: str | None = None
    # How a classifier's logits become scores, if its config.json tells.
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    # Why the model takes only tensors, although it came as a Hugging Face folder.
    problem: str = ""


def pooled_output(pooling: Pooling | None, normalize: bool) -> str:
    """The name of a hidden output. A `pooling` of None stands for the one in the model's own graph."""
    return f"{POOLED}{pooling or 'own'}{'.normalized' if normalize else ''}"


def inheritable_task(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns task settings for a new version. They apply only where that version's files say nothing."""
    own = {field: value for field, value in settings.items() if field != INHERITED}
    return {INHERITED: settings.get(INHERITED, {}) | own} if settings else {}


def with_settings(task: Task, settings: dict[str, Any]) -> Task:
    """Returns the task with a version's settings applied, or raises why they do not fit it."""
    own = dict(settings)
    for field, value in own.pop(INHERITED, {}).items():
        if field not in own and task.sources.get(field, DEFAULT) in (DEFAULT, POOLING_OPTION):
            with contextlib.suppress(InvalidError):
                task = _with_value(task, field, value, "an earlier version")
    for field, value in own.items():
        task = _with_value(task, field, value, "PATCH")
    return task


def _with_value(task: Task, field: str, value: Any, source: str) -> Task:
    try:
        value = getattr(msgspec.convert({field: value}, TaskSettings), field)
    except msgspec.ValidationError as error:
        raise InvalidError(
            f"the task settings are not valid: {error}; the fields are pooling (mean, cls, last or max), "
            "normalize, max_tokens, truncate, prompt and image"
        ) from None
    if value is None:
        return task
    if refusal := _refusal(task, field, value):
        raise InvalidError(f"'{field}' cannot be set: {refusal}")
    if field == "image":
        task, value = msgspec.structs.replace(task, kind="image"), (task.image or {}) | value
    return msgspec.structs.replace(task, sources=task.sources | {field: source}, **{field: value})


def _refusal(task: Task, field: str, value: Any) -> str:
    if field == "image":
        return "the model takes text" if task.text else ""
    if task.text is None:
        return f"the model takes no text, since {task.problem or NO_TOKENIZER}"
    if field in ("pooling", "normalize") and task.kind != "embedding":
        return "the model gives scores, not embeddings"
    if field == "pooling" and task.sources.get("pooling") == GRAPH:
        return "the model's own graph does the pooling"
    if field == "max_tokens" and value > (task.text.capacity or value):
        return f"the model's graph takes at most {task.text.capacity} tokens"
    return ""

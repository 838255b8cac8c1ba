"""Reads a version's task from the files of its Hugging Face folder. Nothing is guessed."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Model
from opserve.runtime.core.tasks import (
    DEFAULT,
    GRAPH,
    POOLED,
    POOLING_OPTION,
    TEXT_INPUTS,
    Pooling,
    Task,
    TextAssets,
    pooled_output,
)
from opserve.runtime.core.tensors import FLOATS, TensorSpec, shapes_agree
from opserve.runtime.files import hub

T = TypeVar("T")

_POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}
# transformers writes a huge model_max_length for a tokenizer that has no limit.
_NO_LIMIT = 1 << 20
# The limit where nothing states one. Attention takes memory by the square of the length.
_DEFAULT_TOKENS = 512


class _ModelConfig(msgspec.Struct):
    architectures: list[str] | None = None
    id2label: dict[int, str | int] | None = None
    problem_type: str | None = None
    hidden_size: int | None = None
    max_position_embeddings: int | None = None


class _TokenizerConfig(msgspec.Struct):
    model_max_length: int | float | None = None
    truncation_side: str | None = None


class _EncoderConfig(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool | None = None


class _PromptsConfig(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _Module(msgspec.Struct):
    type: str


def with_task(model: Model, root: Path, max_length: int | None, default_pooling: Pooling | None) -> Model:
    """Returns the model with the task and labels that its files describe. It blocks.

    Files that cannot be used only set the task's `problem`, since the model still answers tensors.
    """
    if not (assets := hub.assets_in(root)) or model.pipeline:
        return model
    try:
        config = _read(assets, hub.MODEL_CONFIG, _ModelConfig)
        model = _with_classes(model, config)
        if hub.TOKENIZER in assets and any(spec.name == "input_ids" for spec in model.inputs):
            task = _text_task(model, assets, config, max_length)
            if task.output is None:
                task = _embedding_task(model, task, assets, config, default_pooling)
        elif hub.IMAGE_CONFIG in assets and any(len(spec.shape or ()) == 4 for spec in model.inputs):
            image = _read(assets, hub.IMAGE_CONFIG, dict[str, Any])
            task = replace(model.task, kind="image", image=image, sources={"image": hub.IMAGE_CONFIG})
        else:
            raise InvalidError("its graph has no input 'input_ids', nor one for images")
    except InvalidError as error:
        task = Task(problem=str(error))
    return replace(model, task=task)


def _read(assets: dict[str, Path], name: str, kind: type[T], absent: str = "{}") -> T:
    try:
        text = assets[name].read_text("utf-8-sig") if name in assets else absent
        # Python's parser is used because transformers writes NaN and Infinity.
        return msgspec.convert(json.loads(text), kind, str_keys=True)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InvalidError(f"its {name} is not valid: {error}") from None


def _with_classes(model: Model, config: _ModelConfig) -> Model:
    """Finds a classifier's logits, names their classes, and reads how they become scores."""
    kinds = ("ForSequenceClassification", "ForImageClassification")
    found = [spec for spec in _matrices(model) if spec.indices is None]
    found = [spec for spec in found if spec.name == "logits"] or found
    if len(found) != 1 or not any(name.endswith(kinds) for name in config.architectures or ()):
        return model
    (logits,), names = found, config.id2label or {}
    # transformers leaves out id2label for two classes that have no names.
    count = logits.shape[1] if logits.shape and logits.shape[1] > 0 else len(names) or 2
    labels = logits.labels or tuple(str(names.get(index, f"LABEL_{index}")) for index in range(count))
    task = Task(output=logits.name, activation="softmax")
    if config.problem_type == "regression":
        task = replace(task, activation="none")
    elif count == 1 or config.problem_type == "multi_label_classification":
        task = replace(task, activation="sigmoid")
    outputs = tuple(replace(spec, labels=labels) if spec is logits else spec for spec in model.outputs)
    return replace(model, outputs=outputs, task=task)


def _matrices(model: Model) -> list[TensorSpec]:
    """Returns the outputs that may have one vector for each row."""
    own = (spec for spec in model.outputs if not spec.name.startswith(POOLED))
    return [spec for spec in own if spec.datatype in FLOATS and shapes_agree(spec.shape, (-1, -1))]


def _text_task(model: Model, assets: dict[str, Path], config: _ModelConfig, max_length: int | None) -> Task:
    for spec in model.inputs:
        if not spec.optional and (spec.name not in TEXT_INPUTS or not shapes_agree(spec.shape, (-1, -1))):
            raise InvalidError(f"a tokenizer cannot fill its input '{spec.name}'")
    tokenizer = _read(assets, hub.TOKENIZER_CONFIG, _TokenizerConfig)
    encoder = _read(assets, hub.ENCODER_CONFIG, _EncoderConfig)
    prompts = _read(assets, hub.PROMPTS_CONFIG, _PromptsConfig)
    if prompts.truncate_dim:
        raise InvalidError(f"its {hub.PROMPTS_CONFIG} has truncate_dim; remove that, and send 'dimensions'")
    fixed = next((spec.shape[1] for spec in model.inputs if spec.name == "input_ids" and spec.shape), -1)
    if fixed > 0 and all(spec.name != "attention_mask" for spec in model.inputs):
        raise InvalidError("its graph has a fixed length, but no input 'attention_mask'")
    capacity = fixed if fixed > 0 else max_length
    limits = {hub.ENCODER_CONFIG: encoder.max_seq_length}
    if not encoder.max_seq_length:
        limits = {
            hub.TOKENIZER_CONFIG: int(min(_NO_LIMIT, tokenizer.model_max_length or 0)),
            hub.MODEL_CONFIG: config.max_position_embeddings,
        }
    stated = [(n, source) for source, n in (limits | {GRAPH: capacity}).items() if n and 0 < n < _NO_LIMIT]
    max_tokens, source = min(stated, key=lambda each: each[0], default=(_DEFAULT_TOKENS, DEFAULT))
    prompt = (prompts.prompts or {}).get(prompts.default_prompt_name or "") or ""
    has_one_score = any(spec.name == model.task.output and len(spec.labels) == 1 for spec in model.outputs)
    return replace(
        model.task,
        kind="rerank" if has_one_score else "text-classification",
        max_tokens=max_tokens,
        truncate=False,
        prompt=prompt,
        sources={
            "max_tokens": source,
            "truncate": DEFAULT,
            "prompt": hub.PROMPTS_CONFIG if prompt else DEFAULT,
        },
        text=TextAssets(
            tokenizer=str(assets[hub.TOKENIZER]),
            lowercase=bool(encoder.do_lower_case),
            cuts_left=tokenizer.truncation_side == "left",
            capacity=capacity,
        ),
    )


def _embedding_task(
    model: Model, task: Task, assets: dict[str, Path], config: _ModelConfig, default_pooling: Pooling | None
) -> Task:
    steps = [each.type.rpartition(".")[2] for each in _read(assets, hub.MODULES, list[_Module], "[]")]
    # Where the folder lists no steps, vectors get the unit length that OpenAI's clients expect.
    sources = task.sources | {"normalize": hub.MODULES if steps else DEFAULT}
    task = replace(task, kind="embedding", normalize="Normalize" in steps or not steps, sources=sources)
    outputs = {spec.name: spec for spec in model.outputs}
    if pooled_output(None, False) in outputs:
        return replace(task, sources=sources | {"pooling": GRAPH})
    pooled = outputs.get(pooled_output("mean", False))
    width = pooled.shape[-1] if pooled and pooled.shape else -1
    if pooled is None or (width > 0 and width != (config.hidden_size or width)):
        raise InvalidError(
            "it is no sequence classifier, and its graph has no output 'sentence_embedding', nor a "
            "'last_hidden_state' with an input 'attention_mask'"
        )
    if extra := [step for step in steps if step not in ("Transformer", "Pooling", "Normalize")]:
        raise InvalidError(
            f"its {hub.MODULES} lists a {extra[0]} step, which its graph lacks; export the model with all "
            "its steps, to an output named 'sentence_embedding'"
        )
    stated = _read(assets, hub.POOLING_CONFIG, dict[str, Any])
    pooling, source = _pooling_in(stated), hub.POOLING_CONFIG
    if pooling is None:
        pooling, source = default_pooling, POOLING_OPTION
    assert task.text is not None
    return replace(
        task,
        pooling=pooling,
        sources=sources | {"pooling": source} if pooling else sources,
        text=replace(task.text, pools_prompt=bool(stated.get("include_prompt", True))),
    )


def _pooling_in(config: dict[str, Any]) -> Pooling | None:
    """sentence-transformers writes either `pooling_mode`, or a flag for each mode."""
    flagged = [key.removeprefix("pooling_mode_") for key, on in config.items() if "_mode_" in key and on]
    modes = config.get("pooling_mode") or flagged
    stated = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if stated and stated not in _POOLINGS:
        raise InvalidError(
            f"its {hub.POOLING_CONFIG} asks for the pooling {stated}, which is not offered; export the model "
            "with its pooling, to an output named 'sentence_embedding'"
        )
    return _POOLINGS.get(stated)

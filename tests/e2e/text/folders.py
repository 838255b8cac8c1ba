"""Tiny Hugging Face folders, and their answers as tokenizers, onnxruntime and numpy give them."""

import json

import numpy as np
import onnx
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.models import floats, parse, reference

WORDS = [f"w{number}" for number in range(60)]
WIDTH, LIMIT = 8, 24
POOLINGS = {
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
    "max": lambda states: states.max(0),
}
_INPUTS = "int64[N, L] input_ids, int64[N, L] attention_mask, int64[N, L] token_type_ids"
_ATTENTION = """
    words = Gather(word_table, input_ids)
    types = Gather(type_table, token_type_ids)
    x = Add(words, types)
    keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, keys)
    is_real = Cast<to = 9>(attention_mask)
    is_key = Unsqueeze(is_real, one)
    masked = Where(is_key, scores, lowest)
    weights = Softmax(masked)
    mixed = MatMul(weights, x)
    last_hidden_state = Add(mixed, x)
"""


def text(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def tokenizer(shift=0):
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *np.roll(WORDS, shift).tolist()]
    made = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    return made


def encoder(output=f"float[N, L, {WIDTH}] last_hidden_state", head="", **weights):
    return parse(
        f"({_INPUTS}) => ({output}) {{ {_ATTENTION} {head} }}",
        word_table=floats(64, WIDTH, seed=1),
        type_table=floats(2, WIDTH, seed=2),
        one=[1],
        lowest=np.finfo(np.float32).min,
        **weights,
    )


def headed(name, width):
    head = f"first = Gather<axis = 1>(last_hidden_state, zero) {name} = MatMul(first, dense)"
    return encoder(f"float[N, {width}] {name}", head, zero=0, dense=floats(WIDTH, width, seed=3))


def steps(*names):
    return [{"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", *names)]


def write(folder, model=None, files=None, **config):
    """`files` has further JSON files by name."""
    (folder / "onnx").mkdir(parents=True)
    onnx.save(model or encoder(), folder / "onnx/model.onnx")
    saved = tokenizer()
    # Real files carry settings like these, which must be ignored.
    saved.enable_padding(length=6)
    saved.enable_truncation(6)
    saved.save(str(folder / "tokenizer.json"))
    usual = {"config.json": config, "tokenizer_config.json": {"model_max_length": LIMIT}}
    for name, content in (usual | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def outputs(model, items, limit=LIMIT, shift=0):
    """The model's first output for each text or pair, run alone."""
    cutting = tokenizer(shift)
    cutting.enable_truncation(limit)
    feeds = [
        {
            "input_ids": np.array([each.ids]),
            "attention_mask": np.array([each.attention_mask]),
            "token_type_ids": np.array([each.type_ids]),
        }
        for each in cutting.encode_batch(items)
    ]
    return [next(iter(each.values()))[0] for each in reference(model, feeds)]


def embeddings(texts, pooling, normalize=True, **options):
    vectors = np.array([POOLINGS[pooling](each) for each in outputs(encoder(), texts, **options)])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if normalize else vectors

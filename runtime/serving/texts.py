"""Turns texts into a model's inputs, with the tokenizer that its version carries.

Nothing is padded to the longest text. Texts of equal length make up one part of a request, and the worker
merges parts as it does any requests of different lengths.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Model
from opserve.runtime.core.tasks import GRAPH, NO_TOKENIZER, TaskKind, TextAssets, pooled_output
from opserve.runtime.core.tensors import DTYPES, Array, Tensor
from opserve.runtime.files.scratch import lost_files
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.parts import Part

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

MAX_TEXTS = 16_384
# A text is tokenized whole before it can be cut, which takes about 50 bytes for each character.
MAX_CHARACTERS = 1_000_000
_TEXTS_AT_ONCE = 8
# The rows of one part, for a model whose requests the worker cannot split yet.
_UNSPLIT_ROWS = 8
_USES = {
    "embedding": "an embedding model; call it at /v1/embeddings",
    "rerank": "a reranker; call it at /v1/rerank",
    "text-classification": "a classifier; call it at /v1/models/NAME:predict",
}


def output_of(model: Model, kind: TaskKind | None = None) -> str:
    """Returns the output that answers texts. Raises if there is none, or if the model is of another kind."""
    task = model.task
    _assets_of(model)
    if kind and task.kind != kind:
        raise InvalidError(f"{model.title} is {_USES[task.kind]}")
    if problem := embedding_problem(model):
        raise InvalidError(f"{model.title} cannot embed texts: {problem}")
    return task.output or pooled_output(task.pooling, bool(task.normalize))


def embedding_problem(model: Model) -> str:
    """Why an embedding model's settings keep it from answering; empty if they do not."""
    task = model.task
    if task.kind == "embedding" and not task.pooling and task.sources.get("pooling") != GRAPH:
        return (
            "its folder does not state its pooling, which its model card should name; start the server with "
            f"--pooling, or PATCH /v2/models/{model.name}/task with 'pooling' (mean, cls, last or max)"
        )
    if task.prompt and task.text and not task.text.pools_prompt:
        return "it leaves its prompt out of the pooling, which is not offered; set an empty prompt"
    return ""


def _assets_of(model: Model) -> TextAssets:
    if model.task.text is None:
        raise InvalidError(f"{model.title} takes no text, since {model.task.problem or NO_TOKENIZER}")
    return model.task.text


class Tokenized(msgspec.Struct):
    parts: list[Part]
    tokens: int
    # The positions of the documents that were cut.
    cut: list[int] = []


class TextEncoder:
    """Encodes for one version with its present settings. Any thread may use it."""

    def __init__(self, model: Model) -> None:
        self._model, self._task, assets = model, model.task, _assets_of(model)
        self._tokenizer = _read_tokenizer(assets)
        self._side = "left" if assets.cuts_left else "right"
        self._specs = [spec for spec in model.inputs if not spec.optional]
        ids = next(spec for spec in model.inputs if spec.name == "input_ids")
        self._fixed_length = max(ids.shape[1], 0) if ids.shape else 0

    def encode(self, texts: Sequence[str]) -> Tokenized:
        room = self._room(is_pair=False)
        encodings = self._tokenize(texts, "text", self._task.prompt or "")
        return self._grouped(
            self._tokenizer.post_process(self._within(each, room, f"text {place}"))
            for place, each in enumerate(encodings)
        )

    def encode_pairs(self, query: str, documents: Sequence[str], document_tokens: int | None) -> Tokenized:
        """Pairs the query with each document. A pair that is too long is cut as transformers cuts it."""
        room, cut = self._room(is_pair=True), []
        (whole,) = self._tokenize([query], "query", self._task.prompt or "")
        self._within(whole, room, "the query")

        def pair(place: int, document: "Encoding") -> "Encoding":
            first, kept = whole, min(len(document), document_tokens or len(document))
            if len(first) + kept > room:
                # The longer of the two is cut first, down to half of the room.
                shorter = min(len(first), kept, room // 2)
                kept = room - shorter if len(first) <= kept else shorter
                first = self._cut(type(whole).merge([whole]), room - kept)
            if kept < len(document) or len(first) < len(whole):
                cut.append(place)
            return self._tokenizer.post_process(first, self._cut(document, kept))

        tokenized = self._grouped(pair(*each) for each in enumerate(self._tokenize(documents, "document")))
        tokenized.cut = cut
        return tokenized

    def _room(self, is_pair: bool) -> int:
        """How many tokens fit beside the special ones."""
        limit = self._task.max_tokens or MAX_CHARACTERS
        if (room := limit - self._tokenizer.num_special_tokens_to_add(is_pair)) < 1:
            raise InvalidError(f"{self._model.title} has max_tokens {limit}, which leaves no room for text")
        return int(room)

    def _tokenize(self, texts: Sequence[str], what: str, prompt: str = "") -> Iterator["Encoding"]:
        if len(texts) > MAX_TEXTS:
            raise InvalidError(f"a request may have {MAX_TEXTS} {what}s, and this one has {len(texts)}")
        for place, text in enumerate(texts):
            if len(text) > MAX_CHARACTERS:
                raise InvalidError(
                    f"{what} {place} has {len(text)} characters; the limit is {MAX_CHARACTERS}"
                )
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = [prompt + text for text in texts[start : start + _TEXTS_AT_ONCE]]
            # Unlike `encode`, this method lets other threads run.
            yield from self._tokenizer.encode_batch_fast(batch, add_special_tokens=False)

    def _within(self, encoding: "Encoding", room: int, what: str) -> "Encoding":
        if len(encoding) > room and not self._task.truncate:
            limit = self._task.max_tokens or MAX_CHARACTERS
            raise InvalidError(
                f"{what} has {len(encoding) + limit - room} tokens, but {self._model.title} takes at most "
                f'{limit}; shorten it, or PATCH /v2/models/{self._model.name}/task with {{"truncate": true}}'
            )
        return self._cut(encoding, room)

    def _cut(self, encoding: "Encoding", length: int) -> "Encoding":
        if len(encoding) > length:
            # An encoding keeps what its last cut removed, and post-processing would work through all that.
            encoding.truncate(length + 1, direction=self._side)
            encoding.truncate(length, direction=self._side)
        return encoding

    def _grouped(self, encodings: Iterable["Encoding"]) -> Tokenized:
        by_length: dict[int, dict[int, Array]] = {}
        for place, each in enumerate(encodings):
            if not len(each):
                raise InvalidError(f"text {place} has no tokens")
            by_length.setdefault(len(each), {})[place] = np.array((each.ids, each.type_ids), np.int32)
        # Where rows may influence each other, each text runs alone.
        plan, merges = self._model.rows, self._model.merging()[0]
        step = MAX_TEXTS if merges else _UNSPLIT_ROWS if plan.independent else 1
        parts = []
        for _, rows in sorted(by_length.items(), reverse=True):
            places = list(rows)
            for start in range(0, len(places), step):
                chosen = places[start : start + step]
                parts.append(Part(chosen, self._inputs(np.array([rows[place] for place in chosen]))))
        return Tokenized(parts, sum(length * len(rows) for length, rows in by_length.items()))

    def _inputs(self, rows: Array) -> list[Tensor]:
        """`rows` has each text's token ids and type ids."""
        count, _, length = rows.shape
        values = {
            "input_ids": rows[:, 0],
            "token_type_ids": rows[:, 1],
            "attention_mask": 1,
            "position_ids": np.arange(length),
        }
        inputs = []
        for spec in self._specs:
            array = np.zeros((count, self._fixed_length or length), DTYPES[spec.datatype])
            array[:, :length] = values[spec.name]
            inputs.append(Tensor.of(spec.name, array))
        return inputs


# A new binder is made whenever a version's settings change, and the last one goes with the version.
_encoders: weakref.WeakKeyDictionary[Binder, TextEncoder] = weakref.WeakKeyDictionary()
_reading = threading.Lock()


def has_encoder(binder: Binder) -> bool:
    return binder in _encoders


def encoder_of(binder: Binder) -> TextEncoder:
    """Unless `has_encoder`, this reads the tokenizer, so call it on a thread."""
    if binder not in _encoders:
        with _reading:
            if binder not in _encoders:
                _encoders[binder] = TextEncoder(binder.model)
    return _encoders[binder]


def _read_tokenizer(assets: TextAssets) -> "Tokenizer":
    # The library's own threads would compete with the workers for the cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from tokenizers import Tokenizer, normalizers

    try:
        tokenizer = Tokenizer.from_str(Path(assets.tokenizer).read_text("utf-8-sig"))
    except FileNotFoundError:
        raise lost_files() from None
    except OSError:
        raise
    except Exception as error:
        raise InvalidError(f"the model's tokenizer.json cannot be read: {error}") from None
    # The file may pad and cut every text to some length, which transformers ignores too.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if assets.lowercase:
        steps = [normalizers.Lowercase(), *([] if tokenizer.normalizer is None else [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer

"""TensorFlow Serving's `:predict`, which KServe calls its v1 protocol."""

import re
from collections.abc import Callable, Sequence

import msgspec

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.images import image_settings
from opserve.runtime.core.model import Model
from opserve.runtime.core.scores import scores_of
from opserve.runtime.core.tensors import FLOATS, Buffer, Tensor, TensorSpec
from opserve.runtime.serving import texts
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.parts import Part
from opserve.service.dataplane import Dataplane
from opserve.service.http.decoding import parse_json
from opserve.service.http.exchange import Head, Reply
from opserve.service.http.raw import RawExchange
from opserve.service.protocol import instances, predictions
from opserve.service.protocol.instances import InstanceKind
from opserve.service.protocol.request import InferRequest

_PICTURE_FILE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF")
# A body up to this size is read on the event loop, unless it may hold a picture or a text, or is UTF-16.
_QUICK_BYTES = 4096
_NOT_QUICK = re.compile(rb'\A[^{]|b64|\[\s*"|\0')


class PredictBody(msgspec.Struct, gc=False):
    instances: msgspec.Raw


_body_decoder = msgspec.json.Decoder(PredictBody)


class PredictExchange(RawExchange):
    __slots__ = ("_count", "_scores", "_top_k")

    def __init__(
        self,
        dataplane: Dataplane,
        head: Head,
        body: Buffer,
        respond: Callable[[Reply], None],
        top_k: int | None = None,
    ) -> None:
        super().__init__(dataplane, head, body, respond)
        self._top_k = top_k

    def begin(self) -> None:
        body = self._body
        self.start(bool(len(body) > _QUICK_BYTES or self._head.request_coding or _NOT_QUICK.search(body)))

    def is_slow_to_encode(self, request: InferRequest, size_bytes: int) -> bool:
        return True

    def read(self, binder: Binder, body: Buffer) -> tuple[list[Part], tuple[str, ...]]:
        if self._top_k:
            self._scores = scores = _scores_spec(binder.model)
        parts, outputs = self._read_instances(binder, body)
        if self._top_k:
            outputs = (scores.name, scores.indices) if scores.indices else (scores.name,)
        return parts, outputs

    def _read_instances(self, binder: Binder, body: Buffer) -> tuple[list[Part], tuple[str, ...]]:
        model = binder.model
        if _PICTURE_FILE.match(body):
            return self._as_one_part([_pixels(model, [body])])
        try:
            text = bytes(parse_json(body, _body_decoder).instances)
        except InvalidError as error:
            picture = ", or a JPEG, PNG or WebP file" if model.task.image is not None else ""
            raise InvalidError(f'{error}; send {{"instances": [...]}}{picture}') from None
        kind = instances.kind_of(text)
        if kind is InstanceKind.PICTURE and "b64" not in binder.inputs:
            return self._as_one_part([_pixels(model, instances.read_files(text))])
        if kind in (InstanceKind.RECORD, InstanceKind.PICTURE):
            return self._as_one_part(instances.read_records(text, model.inputs))
        if kind is InstanceKind.ROW or any(spec.datatype == "BYTES" for spec in model.inputs):
            return self._as_one_part(instances.read_rows(text, model.inputs))
        if model.task.image is not None:
            raise InvalidError(f'{model.title} takes no text; send a picture as {{"b64": ...}}')
        encoder, output, strings = (
            texts.encoder_of(binder),
            texts.output_of(model),
            instances.read_texts(text),
        )
        self._count = len(strings)
        return encoder.encode(strings).parts, (output,)

    def _as_one_part(self, inputs: list[Tensor]) -> tuple[list[Part], tuple[str, ...]]:
        if not inputs:
            raise InvalidError("the instances give no input")
        self._count = inputs[0].shape[0]
        return [Part([], inputs)], ()

    def write(self, name: str, outputs: list[Tensor]) -> bytes:
        assert self._binder is not None
        model = self._binder.model
        if not self._top_k:
            plan = model.rows
            # The proof knows where the instances went only if they were the rows of its inputs.
            is_known = plan.independent and set(plan.input_axes.values()) == {0}
            return predictions.write_outputs(outputs, self._count, plan.output_axes if is_known else {})
        spec, by_name = self._scores, {each.name: each for each in outputs}
        scores = by_name[spec.name]
        if model.task.activation and spec.name == model.task.output:
            scores = Tensor.of(spec.name, scores_of(scores.array(), model.task.activation))
        indices = by_name[spec.indices] if spec.indices else None
        return predictions.write_classes(scores, indices, spec.labels, self._count, self._top_k)


def _pixels(model: Model, files: Sequence[Buffer]) -> Tensor:
    if model.task.image is None:
        raise InvalidError(
            f"{model.title} has no settings for pictures; PATCH /v2/models/{model.name}/task with "
            '{"image": {...}}, the fields of a preprocessor_config.json'
        )
    return instances.read_pictures(files, image_settings(model.task.image, model.inputs))


def _scores_spec(model: Model) -> TensorSpec:
    """The output that `top_k` ranks."""
    if model.task.kind == "embedding":
        raise InvalidError(f"{model.title} gives embeddings, so top_k does not apply")
    floats = [spec for spec in model.outputs if spec.datatype in FLOATS and not spec.hidden]
    named = [spec for spec in floats if spec.name == model.task.output]
    found = named or [spec for spec in floats if spec.labels or spec.indices] or floats
    if len(found) != 1:
        raise InvalidError(f"top_k needs one output with scores, and {model.title} has {len(found)}")
    return found[0]

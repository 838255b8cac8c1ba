"""OpenAI's embeddings call and Cohere's rerank call. Both name their model in the body."""

import asyncio
import base64
from time import monotonic
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import orjson

from opserve.runtime.core import errors
from opserve.runtime.core.scores import scores_of
from opserve.runtime.core.tensors import Buffer, Tensor
from opserve.runtime.serving import texts
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.parts import Part
from opserve.service.dataplane import LARGE_BYTES
from opserve.service.http.decoding import parse_json
from opserve.service.http.exchange import Reply, error_reply
from opserve.service.http.raw import RawExchange
from opserve.service.reporting import Timeline

# A body up to this size is tokenized in less time than it takes to hand it to a thread and back.
_QUICK_BYTES = 1024
_Positive = Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error"}


class _Addressed(msgspec.Struct):
    model: str


class EmbeddingsBody(_Addressed):
    # Token ids are read only in order to refuse them with a reason.
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Positive | None = None


class Document(msgspec.Struct):
    text: str


class RerankBody(_Addressed):
    query: str
    documents: list[str | Document]
    top_n: _Positive | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: _Positive | None = None
    rank_fields: list[Literal["text"]] | None = None


_ADDRESSED = msgspec.json.Decoder(_Addressed)
_EMBEDDINGS, _RERANK = msgspec.json.Decoder(EmbeddingsBody), msgspec.json.Decoder(RerankBody)


def openai_error(error: errors.OpserveError) -> Reply:
    reply = error_reply(error)
    kind = _ERROR_TYPES.get(reply.status, "invalid_request_error" if reply.status < 500 else "server_error")
    details = {
        "message": msgspec.json.decode(reply.body[0])["error"],
        "type": kind,
        "param": None,
        "code": {401: "invalid_api_key", 404: "model_not_found"}.get(reply.status),
    }
    reply.body = [msgspec.json.encode({"error": details})]
    return reply


class _TextExchange(RawExchange):
    __slots__ = ("_is_quick", "_text")
    _text: Buffer

    def begin(self) -> None:
        self._began = self._decoded = monotonic()
        self._is_quick = False
        if self._head.request_coding or len(self._body) > LARGE_BYTES:
            return self._in_background(self._begin_slowly())
        try:
            self._address()
        except errors.OpserveError as error:
            return self._fail(error)
        if len(self._text) <= _QUICK_BYTES and self.resolve() and self._binder:
            self._is_quick = texts.has_encoder(self._binder)
        self.start(not self._is_quick)

    def resolve(self) -> bool:
        return self._is_quick or super().resolve()

    def take_body(self) -> Buffer:
        text, self._text = self._text, b""
        return text

    async def _begin_slowly(self) -> None:
        await asyncio.to_thread(self._address)
        self.start(True)

    def _address(self) -> None:
        self._text = super().take_body()
        self.target = parse_json(self._text, _ADDRESSED).model[:1024], None


class EmbeddingsExchange(_TextExchange):
    __slots__ = ("_dimensions", "_is_base64", "_normalizes", "_tokens")

    def read(self, binder: Binder, body: Buffer) -> tuple[list[Part], tuple[str, ...]]:
        given, model = parse_json(body, _EMBEDDINGS), binder.model
        output = texts.output_of(model, "embedding")
        items = [given.input] if isinstance(given.input, str) else given.input
        inputs = [each for each in items if isinstance(each, str)]
        if len(inputs) < len(items):
            raise errors.InvalidError(
                "'input' holds token ids, which would be those of another tokenizer; send text. "
                "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        if not inputs:
            raise errors.InvalidError("'input' is an empty list; send at least one text")
        self._dimensions, self._normalizes = given.dimensions, model.task.normalize
        tokenized = texts.encoder_of(binder).encode(inputs)
        self._is_base64, self._tokens = given.encoding_format == "base64", tokenized.tokens
        return tokenized.parts, (output,)

    def write(self, name: str, outputs: list[Tensor]) -> bytes:
        vectors = outputs[0].array()
        if (wanted := self._dimensions) and wanted != vectors.shape[1]:
            if wanted > vectors.shape[1]:
                raise errors.InvalidError(f"'dimensions' is {wanted}, but the model has {vectors.shape[1]}")
            vectors = vectors[:, :wanted].copy()
            if self._normalizes:
                vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(vector.data).decode() if self._is_base64 else vector,
            }
            for index, vector in enumerate(np.require(vectors, requirements=("C", "A")))
        ]
        usage = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        reply = {"object": "list", "data": data, "model": name, "usage": usage}
        return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)

    def deliver(self, reply: Reply | errors.OpserveError, timeline: Timeline | None) -> None:
        super().deliver(reply if isinstance(reply, Reply) else openai_error(reply), timeline)


class RerankExchange(_TextExchange):
    __slots__ = ("_documents", "_reply_fields", "_top_n")

    def read(self, binder: Binder, body: Buffer) -> tuple[list[Part], tuple[str, ...]]:
        given, model = parse_json(body, _RERANK), binder.model
        output = texts.output_of(model, "rerank")
        documents = [each if isinstance(each, str) else each.text for each in given.documents]
        if not documents:
            raise errors.InvalidError("'documents' is an empty list; send at least one")
        tokenized = texts.encoder_of(binder).encode_pairs(given.query, documents, given.max_tokens_per_doc)
        self._top_n, self._documents = given.top_n, documents if given.return_documents else None
        meta: dict[str, Any] = {"tokens": {"input_tokens": tokenized.tokens}}
        if cut := tokenized.cut:
            meta["warnings"] = [
                f"the documents at {cut} were cut; a document and the query have at most "
                f"{model.task.max_tokens} tokens together"
            ]
        self._reply_fields = {"usage": {"total_tokens": tokenized.tokens}, "meta": meta}
        return tokenized.parts, (output,)

    def write(self, name: str, outputs: list[Tensor]) -> bytes:
        logits = outputs[0].array().astype(np.float64).ravel()
        scores = scores_of(logits, "sigmoid").tolist()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self._documents[index]}} if self._documents else {})
            for index in np.argsort(-logits, kind="stable")[: self._top_n].tolist()
        ]
        return orjson.dumps({"model": name, "results": results, **self._reply_fields})

"""What all connections of one HTTP process share."""

import functools
import re
from collections.abc import Hashable
from typing import TYPE_CHECKING
from urllib.parse import unquote

import httptools
import msgspec

from opserve.runtime.core.conversions import CONVERSIONS
from opserve.runtime.core.errors import OpserveError, UnavailableError
from opserve.runtime.serving.backlog import Backlog
from opserve.service.access import Access, Need
from opserve.service.dataplane import Dataplane, Target
from opserve.service.http.date import Date
from opserve.service.http.exchange import Exchange, ExchangeKind, Head, ReformatExchange, Reply
from opserve.service.http.predict import PredictExchange
from opserve.service.http.texts import EmbeddingsExchange, RerankExchange
from opserve.service.protocol.request import parse_version
from opserve.service.settings import Settings

if TYPE_CHECKING:
    from opserve.service.http.connection import HttpConnection

# Bodies up to this size are never refused for lack of room; the limit on connections bounds them.
SMALL_BODY_BYTES = 1 << 20

# Larger bodies may total this many times the limit for one request, or this many bytes if that is more.
_BUFFERED_REQUESTS, _MIN_BUFFERED_BYTES = 2, 256 << 20
# Larger bodies go through ASGI, whose overhead is negligible at that size.
_FAST_BODY_BYTES = 8 << 20
_MODEL = r"/models/([^/?#]+)(?:/versions/([^/?#]+))?"
_INFER_PATH = re.compile(rf"/v2{_MODEL}/infer")
_PREDICT_PATH = re.compile(rf"/v1{_MODEL}:predict(?:\?top_k=([1-9][0-9]{{0,8}}))?")
# The routes whose paths name no model, each with the name of its target. It is empty if the body has it.
_FIXED_PATHS: dict[str, tuple[ExchangeKind, str]] = {
    "/v2/reformat": (ReformatExchange, CONVERSIONS.name),
    "/v1/embeddings": (EmbeddingsExchange, ""),
    "/v1/rerank": (RerankExchange, ""),
    "/v2/rerank": (RerankExchange, ""),
}
ORDINARY_STARTS = (
    b"POST /v2/models/",
    b"POST /v1/models/",
    *(b"POST " + path.encode() for path in _FIXED_PATHS),
)
_UNUSUAL = frozenset({"expect", "transfer-encoding", "upgrade"})


class Ordinary(msgspec.Struct, frozen=True):
    kind: ExchangeKind
    head: Head
    body_bytes: int


class _Collector:
    def __init__(self) -> None:
        self.url = b""
        self.fields: list[tuple[str, str]] = []
        self.is_complete = False

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name.decode("latin-1").lower(), value.decode("latin-1").rstrip(" \t")))

    def on_headers_complete(self) -> None:
        self.is_complete = True


class Front:
    def __init__(self, settings: Settings, dataplane: Dataplane) -> None:
        self.settings = settings
        self.dataplane = dataplane
        self.access = Access(settings)
        self.date = Date()
        self.is_draining = False
        # The bytes of bodies that are not yet answered: by model, or for gRPC by connection.
        self.bodies = Backlog(1, max(_BUFFERED_REQUESTS * settings.max_request_bytes, _MIN_BUFFERED_BYTES))
        # Replies that are ready, with their connections, until the end of this turn of the event loop.
        self.outbox: list[tuple[HttpConnection, Reply]] = []
        # Clients repeat their headers, so the result of parsing them is cached.
        self.recognize = functools.lru_cache(maxsize=2048)(self._recognize)

    def count_body(self, owner: Hashable, change_bytes: int, body_bytes: int = 0) -> None:
        """Counts a body as it grows to `body_bytes`. Call it with a negative change once it is answered.

        Raises if there is no room. The bytes are counted even then, and the caller must subtract them.
        """
        self.bodies.add(owner, 0, change_bytes)
        if body_bytes > SMALL_BODY_BYTES and not self.bodies.has_room(owner, 0, change_bytes):
            raise UnavailableError("too many large requests are under way at once")

    def _recognize(self, text: bytes) -> Ordinary | None:
        """Parses a request line and headers. None unless they begin an ordinary, permitted inference."""
        found = _Collector()
        parser = httptools.HttpRequestParser(found)
        try:
            parser.feed_data(text)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return None
        headers = dict(found.fields)
        is_plain = (
            found.is_complete
            and found.url.isascii()
            and len(headers) == len(found.fields)
            and _UNUSUAL.isdisjoint(headers)
        )
        if not (
            is_plain
            and parser.get_http_version() == "1.1"
            and "close" not in headers.get("connection", "").lower()
        ):
            return None
        body_bytes = int(headers.get("content-length", "0"))
        if not 0 < body_bytes <= min(_FAST_BODY_BYTES, self.settings.max_request_bytes):
            return None
        try:
            if not (route := _route_of(unquote(found.url.decode()))):
                return None
            self.access.check(Need.API, headers)
            kind, target = route
            return Ordinary(kind, Head(target, headers, self.settings.max_request_bytes), body_bytes)
        except OpserveError:
            return None


def _route_of(url: str) -> tuple[ExchangeKind, Target] | None:
    kind: ExchangeKind = Exchange
    if url in _FIXED_PATHS:
        kind, name = _FIXED_PATHS[url]
        return kind, (name, None)
    if path := _PREDICT_PATH.fullmatch(url):
        kind = functools.partial(PredictExchange, top_k=int(path[3]) if path[3] else None)
    elif not (path := _INFER_PATH.fullmatch(url)):
        return None
    return kind, (path[1], parse_version(path[1], path[2]))

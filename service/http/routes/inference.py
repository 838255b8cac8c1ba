"""Inference and layout conversion. Every HTTP process answers these itself."""

import asyncio
import functools
from typing import Annotated, Any

from fastapi import Query, Request, Response

from opserve.runtime.core.conversions import CONVERSIONS
from opserve.service.access import Need
from opserve.service.dataplane import TIMING_HEADER, Target
from opserve.service.http import bodies, decoding
from opserve.service.http.exchange import Exchange, ExchangeKind, Head, ReformatExchange, Reply
from opserve.service.http.predict import PredictBody, PredictExchange
from opserve.service.http.routes.common import Routes, target_of
from opserve.service.status import CLIENT_GONE

route = Routes("inference", is_lenient=True)


@route("POST", "M/infer", Need.API, decoding.Body)
async def infer(request: Request) -> Response:
    """Runs the model. With a `Server-Timing` header or `?timing`, the reply says where the time went."""
    return await run_exchange(request, Exchange, target_of(request))


@route("POST", "/v2/reformat", Need.API, decoding.Body)
async def reformat(request: Request) -> Response:
    """Converts one tensor between the layouts named by the parameters `from` and `to`."""
    return await run_exchange(request, ReformatExchange, (CONVERSIONS.name, None))


@route("POST", "/v1/models/{name}/versions/{version}:predict", Need.API, PredictBody, hidden=True)
@route("POST", "/v1/models/{name}:predict", Need.API, PredictBody)
async def predict(request: Request, name: str, top_k: Annotated[int | None, Query(ge=1)] = None) -> Response:
    """Runs the model on rows, records, texts or pictures. The body may also be one picture's file."""
    return await run_exchange(request, functools.partial(PredictExchange, top_k=top_k), target_of(request))


def head_of(request: Request, target: Target, max_bytes: int | None = None) -> Head:
    headers = dict(request.headers) | ({TIMING_HEADER: ""} if "timing" in request.query_params else {})
    return Head(target, headers, bodies.limit_of(request, max_bytes))


async def run_exchange(request: Request, kind: ExchangeKind, target: Target) -> Response:
    head = head_of(request, target)
    reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
    exchange = kind(bodies.front_of(request).dataplane, head, await bodies.read(request), reply.set_result)
    # With the body read, the only message left is that the client has gone.
    gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        exchange.begin()
        await asyncio.wait([reply, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        exchange.cancel()
    return bodies.ReplyResponse(reply.result()) if reply.done() else Response(status_code=CLIENT_GONE)

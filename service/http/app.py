"""The FastAPI application: all routes in the supervisor, inference and a proxy in further HTTP processes."""

import functools
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opserve.runtime.core import errors
from opserve.runtime.runtime import Supervisor
from opserve.service.http.bodies import Buffering, ReplyResponse
from opserve.service.http.exchange import error_reply
from opserve.service.http.front import Front
from opserve.service.http.routes import (
    batching,
    console,
    examples,
    inference,
    models,
    profiles,
    repository,
    server,
    state,
    task,
    texts,
    traffic,
    tuning,
)
from opserve.service.http.routes.common import BODY_TYPES, SCHEMA_REFERENCE, Error, content_of
from opserve.service.metrics.totals import Totals
from opserve.service.protocol import descriptions


def supervisor_app(front: Front, supervisor: Supervisor, totals: Totals) -> FastAPI:
    app = _app(front)
    app.state.supervisor, app.state.totals = supervisor, totals
    # The server's routes come first: /v2/models/stats must not be taken for a model.
    settings = traffic, batching, examples, state, task, tuning
    for module in (server, models, *settings, profiles, repository, console):
        app.include_router(module.route.router)
    app.openapi = functools.cache(functools.partial(_openapi, app))  # type: ignore[method-assign]
    return app


def follower_app(front: Front, proxy: ASGIApp) -> FastAPI:
    app = _app(front)
    app.mount("", proxy)
    return app


def _app(front: Front) -> FastAPI:
    about = descriptions.server()
    app = FastAPI(
        title=about["name"],
        version=about["version"],
        docs_url=None,
        redoc_url=None,
        openapi_url=None,
        redirect_slashes=False,
    )
    app.state.front = front
    app.include_router(inference.route.router)
    app.include_router(texts.route.router)
    app.add_exception_handler(HTTPException, _routing_error)
    app.add_exception_handler(RequestValidationError, _query_error)
    app.add_middleware(_Failures)
    app.add_middleware(Buffering, front)
    return app


def _openapi(app: FastAPI) -> dict[str, Any]:
    spec = FastAPI.openapi(app)
    _, spec["components"]["schemas"] = msgspec.json.schema_components(
        BODY_TYPES, ref_template=SCHEMA_REFERENCE
    )
    for operation in (operation for path in spec["paths"].values() for operation in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"]["default"] = {"description": "What is wrong", "content": content_of(Error)}
    return spec


async def _routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = (
        f"{error.detail}: {request.method} {request.scope['path'][:256]}; the routes are listed at /docs"
    )
    response = ReplyResponse(error_reply(errors.OpserveError(message), error.status_code))
    response.raw_headers += [
        (name.lower().encode(), value.encode()) for name, value in (error.headers or {}).items()
    ]
    return response


async def _query_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    problems = "; ".join(f"parameter '{each['loc'][-1]}': {each['msg']}" for each in error.errors())
    return ReplyResponse(error_reply(errors.InvalidError(problems)))


class _Failures:
    """Turns every exception into the protocol's error body."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False
        awaits_continue = any(name == b"expect" for name, _ in scope["headers"])

        async def read() -> Message:
            nonlocal awaits_continue
            awaits_continue = False
            return await receive()

        async def write(message: Message) -> None:
            nonlocal has_started
            if awaits_continue and not has_started:
                # The client may or may not send its body now, so the connection cannot be used again.
                fields = [field for field in message["headers"] if field[0] != b"connection"]
                message["headers"] = [*fields, (b"connection", b"close")]
            has_started = True
            await send(message)

        try:
            await self._app(scope, read, write)
        except Exception as error:
            if has_started:
                raise
            await ReplyResponse(error_reply(errors.as_failure(error)))(scope, read, write)

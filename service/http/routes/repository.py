"""Triton's model repository extension."""

import asyncio
import base64
from typing import Any

import msgspec
from fastapi import Request, Response

from opserve.runtime.core.errors import InvalidError
from opserve.service.access import Need
from opserve.service.http import bodies
from opserve.service.http.routes.common import Promote, Routes, supervisor_of
from opserve.service.protocol import descriptions
from opserve.service.protocol.request import load_arguments

route = Routes("repository", is_lenient=True)


class IndexRequest(msgspec.Struct):
    ready: bool | None = None


class ControlRequest(msgspec.Struct):
    parameters: dict[str, Any] | None = None


@route("POST", "/v2/repository/index", Need.API, IndexRequest)
async def index(request: Request) -> Response:
    body = await bodies.read_json(request, IndexRequest)
    return bodies.json_response(descriptions.index(supervisor_of(request), bool(body.ready)))


@route("POST", "/v2/repository/models/{name}/load", Need.ADMIN, ControlRequest)
async def load(request: Request, name: str, promote: Promote = True) -> Response:
    """Loads or reloads a model, from its folder or from the `config` and `file:` parameters."""
    parameters = (await bodies.read_json(request, ControlRequest, None)).parameters or {}
    config, files = await asyncio.to_thread(load_arguments, parameters, _from_base64)
    if not promote:
        await supervisor_of(request).rollouts.hold(name)
    await supervisor_of(request).control.load(name, config, files)
    return Response()


@route("POST", "/v2/repository/models/{name}/unload", Need.ADMIN, ControlRequest)
async def unload(request: Request, name: str) -> Response:
    parameters = (await bodies.read_json(request, ControlRequest)).parameters or {}
    await supervisor_of(request).control.unload(name, parameters.get("unload_dependents") is True)
    return Response()


def _from_base64(name: str, text: Any) -> bytes:
    try:
        return base64.b64decode(text)
    except (ValueError, TypeError):
        raise InvalidError(f"the parameter '{name}' is not base64 text") from None

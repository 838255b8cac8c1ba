"""What route modules share: the checks, the two forms of a model's path, and documented bodies."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Query, Request
from fastapi.security import HTTPBearer

from opserve.runtime.lifecycle.version import Version
from opserve.runtime.runtime import Supervisor
from opserve.service.access import Need
from opserve.service.dataplane import Target
from opserve.service.http.bodies import front_of
from opserve.service.http.routes import strict
from opserve.service.protocol.request import parse_version

F = TypeVar("F", bound=Callable[..., Any])


SCHEMA_REFERENCE = "#/components/schemas/{name}"
FILE = bytes


class Error(msgspec.Struct):
    error: str


# The types that the OpenAPI spec refers to.
BODY_TYPES: list[type] = [Error]


def _guard(need: Need) -> list[Any]:
    async def check(request: Request) -> None:
        front_of(request).access.check(need, request.headers)

    return [] if need is Need.NOTHING else [Depends(check), Depends(HTTPBearer(auto_error=False))]


class Routes:
    """A path that begins with `M` stands for a model's, both with a version and without.

    Every route but a GET refuses unknown queries, and reads its JSON with `strict.read_json`. The exception
    is `is_lenient`, for inference and for protocols that others define, whose clients may send more.
    """

    def __init__(self, tag: str, is_lenient: bool = False) -> None:
        self.router = APIRouter(tags=[tag])
        self._is_lenient = is_lenient

    def __call__(
        self, method: str, path: str, need: Need, body: type | None = None, hidden: bool = False
    ) -> Callable[[F], F]:
        def register(handler: F) -> F:
            forms: dict[str, list[str]] = {path: []}
            if path.startswith("M"):
                forms = {
                    f"/v2/models/{{name}}{path[1:]}": ["name"],
                    f"/v2/models/{{name}}/versions/{{version}}{path[1:]}": ["name", "version"],
                }
            checks = _guard(need)
            if method != "GET" and not self._is_lenient:
                checks.append(Depends(strict.guard(body)))
            for form, names in forms.items():
                extra: dict[str, Any] = {"x-needs": need.name.lower()}
                if names:
                    extra["parameters"] = [
                        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                        for name in names
                    ]
                if body:
                    extra["requestBody"] = {"content": content_of(body)}
                self.router.add_api_route(
                    form,
                    handler,
                    methods=[method],
                    dependencies=checks,
                    response_model=None,
                    openapi_extra=extra,
                    include_in_schema=not hidden,
                )
            return handler

        return register


def content_of(body: type) -> dict[str, Any]:
    if body is FILE:
        return {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    if body not in BODY_TYPES:
        BODY_TYPES.append(body)
    return {"application/json": {"schema": {"$ref": SCHEMA_REFERENCE.format(name=body.__name__)}}}


def supervisor_of(request: Request) -> Supervisor:
    supervisor: Supervisor = request.app.state.supervisor
    return supervisor


def target_of(request: Request) -> Target:
    name = request.path_params["name"]
    return name, parse_version(name, request.path_params.get("version"))


async def _version(request: Request) -> Version:
    return await supervisor_of(request).find(*target_of(request))


Served = Annotated[Version, Depends(_version)]
Promote = Annotated[bool, Query(description="With false, the new version is served by its number only")]

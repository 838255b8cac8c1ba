"""The console and the API's documentation. Everything that they load comes from this server."""

from importlib import resources
from pathlib import Path

from fastapi import Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse

from opserve.runtime.core.errors import NotFoundError
from opserve.service.access import Need
from opserve.service.http.bodies import json_response
from opserve.service.http.routes.common import Routes

route = Routes("console")

_FILES = {
    path.name: path
    for folder in (
        resources.files("fastapi_swagger.resources"),
        resources.files("opserve.service") / "console",
    )
    for path in Path(str(folder)).iterdir()
    if path.suffix in (".html", ".js", ".css", ".png", ".svg")
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@route("GET", "/", Need.NOTHING, hidden=True)
async def console() -> Response:
    return await static_file("index.html")


@route("GET", "/static/{name}", Need.NOTHING, hidden=True)
async def static_file(name: str) -> Response:
    if name not in _FILES:
        raise NotFoundError(f"the console has no file '{name[:256]}'")
    return FileResponse(_FILES[name], headers=_HEADERS)


@route("GET", "/docs", Need.NOTHING, hidden=True)
async def docs() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="opserve API",
        swagger_js_url="static/swagger-ui-bundle.js",
        swagger_css_url="static/swagger-ui.css",
        swagger_favicon_url="static/favicon-32x32.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


@route("GET", "/openapi.json", Need.NOTHING, hidden=True)
async def openapi(request: Request) -> Response:
    return json_response(request.app.openapi())

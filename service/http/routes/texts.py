"""The routes that OpenAI's and Cohere's clients call. Every HTTP process answers these itself."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from opserve.runtime.core.errors import OpserveError
from opserve.service.access import Need
from opserve.service.http.bodies import ReplyResponse, front_of, json_response
from opserve.service.http.routes.common import Routes
from opserve.service.http.routes.inference import run_exchange
from opserve.service.http.texts import (
    EmbeddingsBody,
    EmbeddingsExchange,
    RerankBody,
    RerankExchange,
    openai_error,
)


class _OpenAIRoute(APIRoute):
    """Gives OpenAI's form to the errors that come before the exchange, such as a wrong key."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_errors(request: Request) -> Response:
            try:
                return await handle(request)
            except OpserveError as error:
                return ReplyResponse(openai_error(error))

        return handle_errors


route = Routes("text", is_lenient=True)


@route("POST", "/v1/rerank", Need.API, RerankBody)
@route("POST", "/v2/rerank", Need.API, RerankBody)
async def rerank(request: Request) -> Response:
    """Scores each document against the query, best first. `meta.warnings` lists those that were cut."""
    return await run_exchange(request, RerankExchange, ("", None))


route.router.route_class = _OpenAIRoute


@route("POST", "/v1/embeddings", Need.API, EmbeddingsBody)
async def embeddings(request: Request) -> Response:
    """OpenAI's call, for an embedding model from a Hugging Face folder."""
    return await run_exchange(request, EmbeddingsExchange, ("", None))


@route("GET", "/v1/models", Need.API)
async def list_models(request: Request) -> Response:
    """OpenAI's list is in `data`, and KServe's in `models`."""
    names = sorted({model.name for model in front_of(request).dataplane.executor.catalog})
    data = [{"id": name, "object": "model", "created": 0, "owned_by": "opserve"} for name in names]
    return json_response({"object": "list", "data": data, "models": names})

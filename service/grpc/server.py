"""The gRPC service. Its methods convert, call what HTTP calls, and convert back."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

from runtime import errors
from runtime.models.loading import Version
from runtime.runtime import Runtime
from runtime.triton import config as triton
from service.access import Need
from service.grpc.inference import Inference, parameters_of
from service.http.front import Front
from service.metrics.totals import Totals
from service.protocol import descriptions
from service.protocol.request import load_arguments, parse_version
from service.status import status_of

Method = Callable[[Any, Any, Any], Awaitable[Any]]

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
    507: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
# A stream is not read further while this many of its requests are unanswered.
_STREAM_WINDOW = 256
_SERVICE = "inference.GRPCInferenceService"


async def _abort(context: Any, error: Exception) -> None:
    failure = errors.as_failure(error)
    # The text travels in a header, and clients drop calls whose headers pass 8 KB.
    await context.abort(_CODES.get(status_of(failure), grpc.StatusCode.INTERNAL), str(failure)[:800])


def _needs(need: Need) -> Callable[[Method], Method]:
    def guard(method: Method) -> Method:
        @functools.wraps(method)
        async def guarded(self: "Service", message: Any, context: Any) -> Any:
            try:
                return await method(self, message, self.admit(need, context))
            except Exception as error:
                await _abort(context, error)

        return guarded

    return guard


class Service(service_pb2_grpc.GRPCInferenceServiceServicer):  # type: ignore[misc]
    """Each guarded method gets the call's metadata in place of its context."""

    def __init__(self, front: Front, runtime: Runtime, totals: Totals) -> None:
        self._front, self._runtime, self._totals = front, runtime, totals

    def admit(self, need: Need, context: Any) -> dict[str, str]:
        headers = dict(context.invocation_metadata())
        self._front.access.check_key(need, headers.get("authorization", ""))
        return headers

    def is_ready(self) -> bool:
        return not self._front.is_draining and self._runtime.unready_reason() is None

    @_needs(Need.NOTHING)
    async def ServerLive(self, message: Any, _: Any) -> Any:
        return messages.ServerLiveResponse(live=True)

    @_needs(Need.NOTHING)
    async def ServerReady(self, message: Any, _: Any) -> Any:
        return messages.ServerReadyResponse(ready=self.is_ready())

    @_needs(Need.NOTHING)
    async def ModelReady(self, message: Any, _: Any) -> Any:
        number = parse_version(message.name, message.version)
        return messages.ModelReadyResponse(
            ready=not await descriptions.unready_reason(self._runtime, message.name, number)
        )

    @_needs(Need.API)
    async def ServerMetadata(self, message: Any, _: Any) -> Any:
        return messages.ServerMetadataResponse(**descriptions.server())

    @_needs(Need.API)
    async def ModelMetadata(self, message: Any, _: Any) -> Any:
        described = descriptions.model(self._runtime, await self._find(message), bool(message.version))
        return ParseDict(described, messages.ModelMetadataResponse(), ignore_unknown_fields=True)

    @_needs(Need.API)
    async def ModelConfig(self, message: Any, _: Any) -> Any:
        version = await self._find(message)
        return messages.ModelConfigResponse(config=triton.describe(version.model, version.config))

    @_needs(Need.API)
    async def ModelStatistics(self, message: Any, _: Any) -> Any:
        await self._totals.collect(self._runtime)
        models = descriptions.served(
            self._runtime, message.name, parse_version(message.name, message.version)
        )
        return messages.ModelStatisticsResponse(model_stats=self._totals.statistics(models))

    @_needs(Need.API)
    async def RepositoryIndex(self, message: Any, _: Any) -> Any:
        return messages.RepositoryIndexResponse(models=descriptions.index(self._runtime, message.ready))

    @_needs(Need.ADMIN)
    async def RepositoryModelLoad(self, message: Any, _: Any) -> Any:
        await self._runtime.load(
            message.model_name, *load_arguments(parameters_of(message.parameters), _file)
        )
        return messages.RepositoryModelLoadResponse()

    @_needs(Need.ADMIN)
    async def RepositoryModelUnload(self, message: Any, _: Any) -> Any:
        await self._runtime.unload(
            message.model_name, parameters_of(message.parameters).get("unload_dependents") is True
        )
        return messages.RepositoryModelUnloadResponse()

    @_needs(Need.API)
    async def ModelInfer(self, message: Any, headers: dict[str, str]) -> Any:
        answered = asyncio.get_running_loop().create_future()
        call = Inference(
            self._front.dataplane,
            message,
            headers,
            lambda reply: None if answered.done() else answered.set_result(reply),
        )
        try:
            call.start()
            reply = await answered
        finally:
            call.cancel()
        if isinstance(reply, errors.OpserveError):
            raise reply
        return reply

    async def ModelStreamInfer(self, requests: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
        """Requests run side by side, so that they batch; replies keep their order, with failures in band."""
        try:
            headers = self.admit(Need.API, context)
        except errors.OpserveError as error:
            await _abort(context, error)
        turns: asyncio.Queue[tuple[str, asyncio.Future[Any]] | None] = asyncio.Queue(_STREAM_WINDOW)
        calls: dict[asyncio.Future[Any], Inference] = {}

        async def take_in() -> None:
            async for message in requests:
                answered = asyncio.get_running_loop().create_future()
                await turns.put((message.id, answered))
                try:
                    calls[answered] = Inference(self._front.dataplane, message, headers, answered.set_result)
                    calls[answered].start()
                except errors.OpserveError as error:
                    answered.set_result(error)

        async def take_in_until_the_end() -> None:
            with contextlib.suppress(Exception):  # A message that cannot be read ends the stream.
                await take_in()
            await turns.put(None)

        reading = asyncio.create_task(take_in_until_the_end())
        try:
            while turn := await turns.get():
                request_id, answered = turn
                reply = await asyncio.shield(answered)
                calls.pop(answered, None)
                if isinstance(reply, errors.OpserveError):
                    yield messages.ModelStreamInferResponse(
                        error_message=str(reply), infer_response={"id": request_id}
                    )
                else:
                    yield messages.ModelStreamInferResponse(infer_response=reply)
        finally:
            reading.cancel()
            for call in calls.values():
                call.cancel()

    async def _find(self, message: Any) -> Version:
        return await self._runtime.find(message.name, parse_version(message.name, message.version))


class Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Check(self, message: Any, context: Any) -> Any:
        if message.service not in ("", _SERVICE):
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return health_pb2.HealthCheckResponse(status="SERVING" if self._service.is_ready() else "NOT_SERVING")


def _file(name: str, content: Any) -> bytes:
    if not isinstance(content, bytes):
        raise errors.InvalidError(f"the parameter '{name}' must be a bytes_param")
    return content


async def start(front: Front, runtime: Runtime, totals: Totals, stop: asyncio.Event) -> Awaitable[None]:
    """Begins to listen. What it returns ends once `stop` is set and the calls in flight are answered."""
    settings = front.settings
    options = {
        "grpc.max_receive_message_length": min(settings.max_request_bytes, (1 << 31) - 1),
        "grpc.max_send_message_length": -1,
        "grpc.so_reuseport": 0,
        "grpc.max_allowed_incoming_connections": settings.max_connections,
    }
    server = grpc.aio.server(
        options=list(options.items()), maximum_concurrent_rpcs=4 * settings.max_connections
    )
    service = Service(front, runtime, totals)
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(Health(service), server)
    address = (
        f"[{settings.host}]:{settings.grpc_port}"
        if ":" in settings.host
        else f"{settings.host}:{settings.grpc_port}"
    )
    try:
        if settings.tls_cert and settings.tls_key:
            pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise errors.InvalidError(f"cannot listen for gRPC on {address}; is the port in use?") from None
    await server.start()

    async def drain() -> None:
        await stop.wait()
        await asyncio.sleep(settings.drain_seconds)
        await server.stop(settings.runtime.run_timeout_seconds)

    return drain()

"""Listens for gRPC: routes calls, checks keys, turns errors into statuses, and reports health."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2 as messages

from runtime import errors
from runtime.runtime import Runtime
from service.access import Need
from service.grpc.inference import infer, parse
from service.grpc.methods import Methods
from service.grpc.stream import infer_stream
from service.http.front import Front
from service.metrics.totals import Totals
from service.status import status_of

log = logging.getLogger(__name__)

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
_SERVICE = "inference.GRPCInferenceService"
_WATCH_SECONDS = 0.1


async def _abort(context: Any, error: Exception) -> None:
    failure = errors.as_failure(error)
    # The text travels in a header, and clients drop calls whose headers pass 8 KB.
    text = str(failure).encode(errors="replace")[:2000].decode(errors="ignore")
    await context.abort(_CODES.get(status_of(failure), grpc.StatusCode.INTERNAL), text)


def _serialized(message: Any) -> Any:
    return message.SerializeToString()


class _Router:
    """Every method is registered as taking a stream of bytes, which is the same on the wire.

    Its handler then runs before the message is received, so a caller without a key can make us hold nothing.
    """

    def __init__(self, front: Front, methods: Methods, closing: asyncio.Event) -> None:
        self._front, self._methods, self._closing = front, methods, closing

    def handlers(self) -> dict[str, Any]:
        """Triton's other methods get gRPC's own UNIMPLEMENTED."""
        return {
            **{name: self._parsing(name, *method) for name, method in self._methods.by_name().items()},
            "ModelInfer": self._unary(Need.API, functools.partial(infer, self._front.dataplane)),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream, None, _serialized),
        }

    def _admit(self, need: Need, context: Any) -> dict[str, str]:
        headers = dict(context.invocation_metadata())
        self._front.access.check_key(need, headers.get("authorization", ""))
        return headers

    def _parsing(self, name: str, need: Need, method: Callable[[Any], Awaitable[Any]]) -> Any:
        kind = getattr(messages, f"{name}Request")
        return self._unary(need, lambda payload, _: method(parse(kind, payload)))

    def _unary(self, need: Need, method: Callable[[bytes, dict[str, str]], Awaitable[Any]]) -> Any:
        async def handle(_: Any, context: Any) -> Any:
            try:
                headers = self._admit(need, context)
                if (payload := await context.read()) is grpc.aio.EOF:
                    raise errors.InvalidError("the call has no message")
                return await method(payload, headers)
            except Exception as error:
                await _abort(context, error)

        return grpc.stream_unary_rpc_method_handler(handle, None, _serialized)

    async def _stream(self, payloads: AsyncIterator[bytes], context: Any) -> None:
        try:
            headers = self._admit(Need.API, context)
            await infer_stream(self._front.dataplane, payloads, headers, context.write, self._closing)
        except errors.OpserveError as error:
            await _abort(context, error)


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    def __init__(self, methods: Methods, closing: asyncio.Event) -> None:
        self._methods, self._closing = methods, closing

    async def Check(self, message: Any, context: Any) -> Any:
        reply = self._status(message.service)
        if reply.status == reply.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"unknown service; ask for '' or '{_SERVICE}'")
        return reply

    async def Watch(self, message: Any, context: Any) -> AsyncIterator[Any]:
        told = None
        while True:
            is_last = self._closing.is_set()
            if (reply := self._status(message.service)) != told:
                yield (told := reply)
            if is_last:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _WATCH_SECONDS)

    def _status(self, service: str) -> Any:
        status = "SERVING" if self._methods.is_ready() else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(
            status=status if service in ("", _SERVICE) else "SERVICE_UNKNOWN"
        )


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
    # Ends the calls that would otherwise stay open for as long as their clients like.
    closing = asyncio.Event()
    methods = Methods(front, runtime, totals)
    handlers = _Router(front, methods, closing).handlers()
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(_Health(methods, closing), server)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    address = f"{host}:{settings.grpc_port}"
    try:
        if settings.tls_cert and settings.tls_key:
            pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise errors.InvalidError(f"cannot listen for gRPC on {address}; is the port in use?") from None
    await server.start()
    log.info("listening for gRPC on %s:%d", host, port)

    async def drain() -> None:
        await stop.wait()
        await asyncio.sleep(settings.drain_seconds)
        closing.set()
        await server.stop(settings.runtime.run_timeout_seconds)

    return drain()

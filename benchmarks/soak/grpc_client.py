"""One grpcio channel that lasts the whole run, with unary calls, deadlines, cancellations and streams."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2 as messages
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from benchmarks.soak.calls import ANSWER_SECONDS, Case, Reply, UnansweredError

INFER = "/inference.GRPCInferenceService/ModelInfer"
STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Channels to one address would otherwise share a connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 10_000),
]
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}


def encode(case: Case, request_id: str = "") -> bytes:
    if "grpc" not in case.encoded:
        case.encoded["grpc"] = messages.ModelInferRequest(
            model_name=case.model,
            inputs=[
                {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": array.shape}
                for name, array in case.inputs.items()
            ],
            raw_input_contents=[array.tobytes() for array in case.inputs.values()],
            parameters={
                name: {_PARAMETER_FIELDS[type(each)]: each} for name, each in case.parameters.items()
            },
        ).SerializeToString()
    # Serialized messages merge when they are joined.
    return case.encoded["grpc"] + messages.ModelInferRequest(id=request_id).SerializeToString()


def decode(response: Any) -> Reply:
    (output,), (content,) = response.outputs, response.raw_output_contents
    y = np.frombuffer(content, triton_to_np_dtype(output.datatype)).reshape(output.shape)
    return Reply(200, version=int(response.model_version), y=y)


def decode_streamed(message: Any) -> Reply:
    return Reply(None, message.error_message) if message.error_message else decode(message.infer_response)


def decode_failure(error: Any) -> Reply:
    return Reply(_STATUSES.get(error.code(), 500), f"{error.code().name}: {error.details()}")


class Channel:
    def __init__(self, address: str) -> None:
        self.channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._infer = self.channel.unary_unary(INFER, None, messages.ModelInferResponse.FromString)
        self.open_stream = self.channel.stream_stream(
            STREAM, None, messages.ModelStreamInferResponse.FromString
        )

    async def infer(self, case: Case, deadline_seconds: float | None = None) -> Reply:
        try:
            return decode(await self._infer(encode(case), timeout=deadline_seconds or ANSWER_SECONDS))
        except grpc.RpcError as error:
            reply = decode_failure(error)
        if reply.status == 504 and not (deadline_seconds or "timeout" in case.parameters):
            raise UnansweredError(reply.message)
        return reply

    async def abandon(self, case: Case, seconds: float) -> None:
        call = self._infer(encode(case))
        await asyncio.sleep(seconds)
        call.cancel()

    async def abandon_stream(self, cases: list[Case], seconds: float) -> None:
        """Opens a stream, sends the requests, and cancels it without reading."""
        call = self.open_stream(iter([encode(case) for case in cases]))
        await asyncio.sleep(seconds)
        call.cancel()


class Stream:
    """One stream that many callers share. If it ends, its waiting requests are unanswered, and it reopens."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._ids = channel, map(str, itertools.count())
        self._open()

    async def infer(self, case: Case) -> Reply:
        request_id, reply = next(self._ids), asyncio.get_running_loop().create_future()
        self._waiting.append((request_id, reply))
        self._outbox.put_nowait(encode(case, request_id))
        try:
            return await asyncio.wait_for(reply, ANSWER_SECONDS)
        except TimeoutError:
            raise UnansweredError(f"no reply in {ANSWER_SECONDS} s") from None

    def close(self) -> None:
        self._reader.cancel()

    def _open(self) -> None:
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._waiting: deque[tuple[str, asyncio.Future[Reply]]] = deque()
        self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        call, ending = self._channel.open_stream(_drained(self._outbox)), "the server ended the stream"
        try:
            async for message in call:
                if not self._waiting or self._waiting[0][0] != message.infer_response.id:
                    ending = f"the reply to request '{message.infer_response.id}' came out of turn"
                    break
                if not (reply := self._waiting.popleft()[1]).done():
                    reply.set_result(decode_streamed(message))
        except grpc.RpcError as error:
            ending = f"the stream failed: {decode_failure(error).message}"
        finally:
            call.cancel()
            self._outbox.put_nowait(None)
        # Requests that arrive in this pause fail too, so that an ending is noticed even if none was waiting.
        await asyncio.sleep(1)
        for _, reply in self._waiting:
            if not reply.done():
                reply.set_exception(UnansweredError(ending))
        self._open()


async def _drained(outbox: asyncio.Queue[bytes | None]) -> AsyncIterator[bytes]:
    while message := await outbox.get():
        yield message

"""Streaming inference: requests run side by side, so that they batch, and replies keep their order."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from tritonclient.grpc import service_pb2 as messages

from runtime.errors import OpserveError, UnavailableError
from service.dataplane import Dataplane
from service.grpc.inference import Inference, parse

# A stream is not read further while this many of its requests are unanswered.
_WINDOW = 256


async def infer_stream(
    dataplane: Dataplane,
    payloads: AsyncIterator[bytes],
    headers: Mapping[str, str],
    write: Callable[[Any], Awaitable[None]],
    closing: asyncio.Event,
) -> None:
    """A request's failure travels in band. `closing` ends the stream, once what was read is answered."""
    turns: asyncio.Queue[Inference | None] = asyncio.Queue()
    room = asyncio.Semaphore(_WINDOW)
    unanswered: set[Inference] = set()

    async def take_in() -> None:
        async for payload in payloads:
            call = Inference(dataplane, parse(messages.ModelInferRequest, payload), headers)
            unanswered.add(call)
            turns.put_nowait(call)
            # Decoded here whatever its size, since the requests of a sequence must begin in order.
            call.begin(is_large=False)
            await room.acquire()

    reading = asyncio.create_task(take_in())
    reading.add_done_callback(lambda _: turns.put_nowait(None))
    waiting = asyncio.create_task(closing.wait())
    waiting.add_done_callback(lambda _: reading.cancel())
    try:
        while call := await turns.get():
            await write(_in_band(call.id, await call.reply))
            unanswered.remove(call)
            room.release()
    finally:
        reading.cancel()
        waiting.cancel()
        for each in unanswered:
            each.cancel()
    if reading.cancelled():
        raise UnavailableError("the server is shutting down")
    reading.result()


def _in_band(request_id: str, reply: Any) -> Any:
    if isinstance(reply, OpserveError):
        return messages.ModelStreamInferResponse(error_message=str(reply), infer_response={"id": request_id})
    reply.parameters["triton_final_response"].bool_param = True
    return messages.ModelStreamInferResponse(infer_response=reply)

"""Plays bytes to a gRPC connection that has no socket. The fuzzer and the property tests both use it."""

import asyncio
from types import SimpleNamespace

import h2.connection
from h2.settings import SettingCodes

from opserve.runtime.runtime import RuntimeSettings
from opserve.service.grpc.connection import GrpcConnection
from opserve.service.grpc.rpc import Rpc
from opserve.service.http.front import Front
from opserve.service.settings import Settings
from tests.e2e.grpc.support import call_headers, framed


class Echo(Rpc):
    def received(self, payload):
        self.send(bytes(payload))

    def ended(self):
        self.finish()


class Transport(asyncio.Transport):
    def __init__(self):
        super().__init__()
        self.written, self.reading = bytearray(), True
        self.write = self.written.extend
        self.is_reading = lambda: self.reading
        self.is_closing = self.can_write_eof = lambda: False
        self.get_write_buffer_size = lambda: 0
        self.close = lambda: None

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True


def play(pieces):
    """Returns what the server wrote. Raises if the connection does, or if it keeps anything once lost."""

    async def run():
        failures = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: failures.append(context))
        front = Front(Settings(runtime=RuntimeSettings(store="unused"), max_request_bytes=1 << 20), None)
        connection, transport = GrpcConnection(front, Echo, SimpleNamespace(connections=set())), Transport()
        connection.connection_made(transport)
        for piece in pieces:
            connection.data_received(piece)
            while not transport.reading:
                await asyncio.sleep(0)
        for _ in range(5):
            await asyncio.sleep(0)
        connection.connection_lost(None)
        assert not failures and not connection.streams and front.bodies.size_bytes == 0, failures
        return bytes(transport.written)

    return asyncio.run(run())


def conversation(messages):
    """A client that has sent each message twice on a stream of its own, among other frames; and its bytes."""
    client = h2.connection.H2Connection()
    client.initiate_connection()
    for index, message in enumerate(messages):
        stream = client.get_next_available_stream_id()
        client.send_headers(
            stream, call_headers("/echo", grpc_timeout=f"{100 + index % 2}S"), priority_weight=2
        )
        client.send_data(stream, framed(message), pad_length=index % 2 or None)
        client.ping(b"12345678")
        client.increment_flow_control_window(1000, stream)
        client.send_data(stream, framed(message), end_stream=True)
    client.update_settings({SettingCodes.MAX_FRAME_SIZE: 20_000})
    stream = client.get_next_available_stream_id()
    client.send_headers(stream, call_headers("/echo"))
    client.reset_stream(stream)
    return client, client.data_to_send()

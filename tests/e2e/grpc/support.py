"""Clients for the gRPC tests: grpcio with its retries off, and the h2 library for what grpcio will not do."""

import collections
import socket
import struct
from dataclasses import dataclass, field
from urllib.parse import unquote

import grpc
import h2.config
import h2.connection
import h2.events
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

SERVICE = "/inference.GRPCInferenceService"
INFER, STREAM, LIVE = f"{SERVICE}/ModelInfer", f"{SERVICE}/ModelStreamInfer", f"{SERVICE}/ServerLive"
OPTIONS = [
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
]


def connect(server, *options):
    return grpc.insecure_channel(server.grpc_address, [*OPTIONS, *options])


def ask(model, value=0, size=1, **fields):
    """A request whose input is a row of `size` floats."""
    x = np.full((1, size), value, np.float32)
    tensor = {"name": "x", "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[tensor], raw_input_contents=[x.tobytes()], **fields
    )


def values(reply):
    return np.frombuffer(getattr(reply, "infer_response", reply).raw_output_contents[0], np.float32)


def framed(message, is_compressed=False):
    payload = message if isinstance(message, bytes) else message.SerializeToString()
    return struct.pack(">BI", is_compressed, len(payload)) + payload


def call_headers(path, **more):
    fixed = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    named = {name.replace("_", "-"): value for name, value in more.items()}
    return list((fixed | {"content-type": "application/grpc", "te": "trailers"} | named).items())


@dataclass
class Outcome:
    headers: dict = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    is_over: bool = False
    reset_code: int | None = None

    @property
    def status(self):
        return next(
            each.name for each in grpc.StatusCode if str(each.value[0]) == self.headers["grpc-status"]
        )

    @property
    def details(self):
        return unquote(self.headers["grpc-message"])

    def messages(self, kind=service_pb2.ModelInferResponse):
        at, found = 0, []
        while at < len(self.body):
            end = at + 5 + int.from_bytes(self.body[at + 1 : at + 5])
            found.append(kind.FromString(bytes(self.body[at + 5 : end])))
            at = end
        return found


class H2Client:
    """h2 checks the server's frames strictly, and raises if the server overruns a window."""

    def __init__(self, server):
        host, port = server.grpc_address.split(":")
        self.socket = socket.create_connection((host, int(port)), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="latin-1"))
        self.outcomes = collections.defaultdict(Outcome)
        # The streams whose windows this client does not refill.
        self.unread = set()
        self._pongs = 0
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(1 << 30)
        self.ping()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, path, **headers):
        stream = self.h2.get_next_available_stream_id()
        self.h2.send_headers(stream, call_headers(path, **headers))
        return stream

    def send(self, stream, data, end=False):
        """Sends as much as the server's windows allow. Returns how much that was."""
        size, step = (
            min(len(data), self.h2.local_flow_control_window(stream)),
            self.h2.max_outbound_frame_size,
        )
        for start in range(0, size, step):
            self.h2.send_data(stream, data[start : min(size, start + step)])
        if end:
            self.h2.end_stream(stream)
        self.flush()
        return size

    def call(self, path, data, **headers):
        stream = self.open(path, **headers)
        self.send(stream, data, end=True)
        return self.outcome(stream)

    def outcome(self, stream):
        self.wait(lambda: self.outcomes[stream].is_over)
        return self.outcomes[stream]

    def ping(self):
        """Returns once the server has read all that was sent before."""
        before = self._pongs
        self.h2.ping(b"12345678")
        self.wait(lambda: self._pongs > before)

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def wait(self, check):
        self.flush()
        while not check():
            data = self.socket.recv(1 << 20)
            assert data, "the server closed the connection"
            for event in self.h2.receive_data(data):
                self._note(event)
            self.flush()

    def _note(self, event):
        assert not isinstance(event, h2.events.ConnectionTerminated), event
        outcome = self.outcomes[getattr(event, "stream_id", 0)]
        if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
            outcome.headers.update(event.headers)
        elif isinstance(event, h2.events.DataReceived):
            outcome.body += event.data
            if event.stream_id not in self.unread:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, h2.events.StreamEnded):
            outcome.is_over = True
        elif isinstance(event, h2.events.StreamReset):
            outcome.is_over, outcome.reset_code = True, event.error_code
        elif isinstance(event, h2.events.PingAckReceived):
            self._pongs += 1

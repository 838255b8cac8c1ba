"""A channel outlives any number of calls and cancellations, and calls that end badly leave nothing behind."""

import gzip
import queue
import re
import signal
import threading

import grpc
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.e2e.grpc.support import INFER, LIVE, SERVICE, STREAM, H2Client, ask, connect, framed, values
from tests.e2e.triton.support import GrpcServer
from tests.harness import eventually, together
from tests.models import plus


def calls_in_memory(server):
    def counts():
        return re.findall(r"calls in memory: (\d+)\n", server.log)

    before = len(counts())
    server.process.send_signal(signal.SIGUSR2)
    return int(eventually(lambda: counts()[before:])[0])


@pytest.mark.parametrize("calls", [4800, pytest.param(80_000, marks=pytest.mark.slow)])
def test_a_stream_stays_open_beside_thousands_of_calls_and_cancellations(stub, calls):
    requests = queue.Queue()
    replies = stub.ModelStreamInfer(iter(requests.get, None))

    def call_often(thread):
        for index in range(thread, calls, 16):
            assert values(stub.ModelInfer(ask("plus", index), timeout=60 + index)) == index + 1
            if index % 7 == 0:
                stub.ModelInfer.future(ask("late")).cancel()

    for number in (1, 2):
        requests.put(ask("plus", number))
        assert values(next(replies)) == number + 1
        if number == 1:
            together(call_often, range(16))
    requests.put(None)
    assert list(replies) == [] and replies.code() == grpc.StatusCode.OK


def test_more_calls_at_once_than_a_connection_has_streams(stub):
    stub.ServerLive(service_pb2.ServerLiveRequest())
    calls = [stub.ModelInfer.future(ask("late", index)) for index in range(1500)]
    assert [values(each.result()).item() for each in calls] == list(range(1, 1501))


def test_calls_that_end_badly_are_freed_without_the_cycle_collector(served):
    with H2Client(served) as client:
        waiting, compressed = framed(ask("late", size=50_000)), {"grpc_encoding": "gzip"}
        for path in (INFER, STREAM):
            assert client.call(path, waiting, grpc_timeout="20m").status == "DEADLINE_EXCEEDED"
            assert client.call(path, waiting + b"\0").status == "INVALID_ARGUMENT"
            assert client.call(path, framed(b"\xff")).status == "INVALID_ARGUMENT"
            cut_off = gzip.compress(bytes(20 << 20), 1)[:-100]
            assert "cut off" in client.call(path, framed(cut_off, True), **compressed).details
            for failing in (ask("absent"), ask("plus", outputs=[{"name": "absent"}])):
                assert client.call(path, framed(failing)).status != "OK" or path == STREAM
        for method, request in (("ModelMetadata", {"name": "absent"}), ("RepositoryModelLoad", {})):
            message = getattr(service_pb2, f"{method}Request")(**request)
            assert client.call(f"{SERVICE}/{method}", framed(message)).status != "OK"

        unfinished = [
            (INFER, waiting),
            (INFER, waiting[:-1]),
            (INFER, framed(gzip.compress(ask("late", size=5 << 20).SerializeToString(), 1), True)),
            (STREAM, waiting + framed(ask("absent")) + framed(ask("plus"))),
            ("/grpc.health.v1.Health/Watch", framed(b"")),
        ]
        streams = []
        for path, data in unfinished * 2:
            streams.append(client.open(path, grpc_timeout="1H", **compressed))
            client.send(streams[-1], data)
        for stream in streams[: len(unfinished)]:
            client.h2.reset_stream(stream)
        client.ping()
        assert calls_in_memory(served) > 0
    eventually(lambda: calls_in_memory(served) == 0)


def test_the_server_ends_a_call_at_its_deadline_and_stops_its_work(served, client):
    before = served.metric("opserve_requests_total", model="late", status="499")
    for timeout in ("50m", "50000u", "50000000n", "0S"):
        assert client.call(INFER, framed(ask("late")), grpc_timeout=timeout).status == "DEADLINE_EXCEEDED"
    assert served.metric("opserve_requests_total", model="late", status="499") >= before + 3
    assert client.outcome(client.open(STREAM, grpc_timeout="1S")).status == "DEADLINE_EXCEEDED"
    for timeout in ("60S", "1M", "99999999H"):
        assert client.call(INFER, framed(ask("plus")), grpc_timeout=timeout).status == "OK"


def test_streams_whose_replies_are_not_read_are_held_back_and_hold_up_nothing_else(client):
    request = framed(ask("plus", size=1 << 18))
    sent_bytes = {client.open(STREAM): 0 for _ in range(3)}
    client.unread.update(sent_bytes)

    def send_more(stream):
        sent_bytes[stream] += client.send(stream, request[sent_bytes[stream] % len(request) :])
        client.ping()

    def send_and_list_resets():
        for stream in sent_bytes:
            if not client.outcomes[stream].is_over:
                send_more(stream)
        return [each for each in sent_bytes if client.outcomes[each].is_over]

    for _ in range(200):
        send_and_list_resets()
    assert all(16 << 20 < each < 64 << 20 for each in sent_bytes.values())
    assert values(client.call(INFER, framed(ask("plus", 1))).messages()[0]) == 2

    # After the client timeout, the server has room to keep two of the three.
    (reset,) = eventually(send_and_list_resets)
    kept = min(sent_bytes.keys() - {reset})
    client.h2.increment_flow_control_window(1 << 29, kept)
    while sent_bytes[kept] % len(request):
        send_more(kept)
    client.h2.end_stream(kept)
    replies = client.outcome(kept).messages(service_pb2.ModelStreamInferResponse)
    assert len(replies) == sent_bytes[kept] // len(request) and (values(replies[-1]) == 1).all()


def test_a_backlog_of_small_requests_does_not_delay_pings_or_other_calls(client):
    stream = client.open(STREAM)
    client.send(stream, b"".join(framed(ask("late", index)) for index in range(1000)), end=True)
    client.ping()
    assert client.call(LIVE, framed(b"")).status == "OK"
    # `late` takes a second for each 256 requests, so the ping has overtaken most of them.
    assert len(client.outcomes[stream].body) < 600 * len(framed(ask("late")))
    replies = client.outcome(stream).messages(service_pb2.ModelStreamInferResponse)
    assert [values(each).item() for each in replies] == list(range(1, 1001))


def test_a_stream_carries_many_times_its_window(stub):
    requests = (ask("plus", index, size=1 << 20) for index in range(30))
    for index, reply in enumerate(stub.ModelStreamInfer(requests)):
        assert (values(reply) == index + 1).all()
    assert index == 29


@pytest.mark.parametrize("coding", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_messages_small_and_large_keep_their_order(stub, coding):
    sizes = [1000, 2 << 20, 1000, 2 << 20, 1000]
    requests = (ask("plus", index, size) for index, size in enumerate(sizes))
    replies = [values(each) for each in stub.ModelStreamInfer(requests, compression=coding)]
    assert [(each.size, each.min(), each.max()) for each in replies] == [
        (size, index + 1, index + 1) for index, size in enumerate(sizes)
    ]


def test_calls_under_way_at_shutdown_are_answered_without_a_retry():
    with GrpcServer() as server, connect(server) as channel:
        server.upload("late", plus(1))
        server.batching("late", max_queue_delay_ms=1000)
        stub, sent = GRPCInferenceServiceStub(channel), threading.Event()

        def requests():
            yield ask("late", 1)
            sent.set()

        calls = [stub.ModelInfer.future(ask("late", 1, size)) for size in (1, 1 << 21)]
        replies = stub.ModelStreamInfer(requests())
        assert sent.wait(60)
        stub.ServerLive(service_pb2.ServerLiveRequest())
        server.process.send_signal(signal.SIGTERM)
        for reply in (next(replies), *(each.result() for each in calls)):
            assert (values(reply) == 2).all()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log

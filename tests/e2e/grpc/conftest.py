import sys

import pytest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.e2e.grpc.support import H2Client, connect
from tests.e2e.triton.support import GrpcServer
from tests.models import plus

# The server runs without its cycle collector, and at SIGUSR2 logs how many calls are still in memory.
COUNTING = """
import gc, signal
def count(*_):
    from opserve.service.grpc.inference import Inference
    from opserve.service.grpc.rpc import Rpc
    alive = sum(issubclass(type(each), (Rpc, Inference)) for each in gc.get_objects())
    print(f"calls in memory: {alive}", flush=True)
gc.disable()
signal.signal(signal.SIGUSR2, count)
from opserve.service.cli import main
main()
"""


@pytest.fixture(scope="package")
def served():
    """`plus` adds 1. So does `late`, but a request to it waits a second for others to batch with."""
    command = [sys.executable, "-c", COUNTING]
    with GrpcServer("--client-timeout", 5, command=command, env={"OPSERVE_HTTP_WORKERS": "1"}) as server:
        for name in ("plus", "late"):
            server.upload(name, plus(1))
        server.batching("late", max_queue_delay_ms=1000, max_batch_size=4096)
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def channel(served):
    with connect(served) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return GRPCInferenceServiceStub(channel)


@pytest.fixture
def client(served):
    with H2Client(served) as connected:
        yield connected

"""Server reflection, through which tools such as grpcurl learn the schema."""

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from opserve.runtime.core import errors
from opserve.runtime.core.tensors import Buffer
from opserve.service.grpc.inference import parse
from opserve.service.grpc.methods import SERVICE
from opserve.service.grpc.rpc import Rpc

# The two versions have the same messages.
PATHS = [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]

_servicer = reflection.ReflectionServicer(
    [SERVICE, health_pb2.DESCRIPTOR.services_by_name["Health"].full_name, reflection.SERVICE_NAME]
)


class Reflection(Rpc):
    __slots__ = ()

    def received(self, payload: Buffer) -> None:
        request = parse(reflection_pb2.ServerReflectionRequest, payload)
        for reply in _servicer.ServerReflectionInfo([request], None):
            self.send(reply.SerializeToString())

    def ended(self) -> None:
        self.finish()

    def wind_up(self) -> None:
        self.finish(errors.UnavailableError("the server is shutting down"))

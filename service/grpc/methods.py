"""Every gRPC method but inference. Each converts, calls what HTTP calls, and converts back."""

import asyncio
from typing import Any

from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2 as messages

from opserve.runtime.core import errors
from opserve.runtime.lifecycle.version import Version
from opserve.runtime.runtime import Supervisor
from opserve.runtime.triton.description import describe
from opserve.service.access import Need
from opserve.service.grpc.inference import parameters_of, parse
from opserve.service.http.front import Front
from opserve.service.metrics.statistics import statistics
from opserve.service.metrics.totals import Totals
from opserve.service.protocol import descriptions
from opserve.service.protocol.request import load_arguments, parse_version

SERVICE = "inference.GRPCInferenceService"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
HEALTH_WATCH = "/grpc.health.v1.Health/Watch"

# For each gRPC method: the key that it needs, and the method of `Methods` that answers it.
_TRITON_METHODS = {
    "ServerLive": (Need.NOTHING, "_live"),
    "ServerReady": (Need.NOTHING, "_ready"),
    "ModelReady": (Need.NOTHING, "_model_ready"),
    "ServerMetadata": (Need.API, "_metadata"),
    "ModelMetadata": (Need.API, "_model_metadata"),
    "ModelConfig": (Need.API, "_model_config"),
    "ModelStatistics": (Need.API, "_statistics"),
    "RepositoryIndex": (Need.API, "_index"),
    "RepositoryModelLoad": (Need.ADMIN, "_load"),
    "RepositoryModelUnload": (Need.ADMIN, "_unload"),
}
NEEDS = {
    **{f"/{SERVICE}/{name}": need for name, (need, _) in _TRITON_METHODS.items()},
    **dict.fromkeys((HEALTH_CHECK, HEALTH_WATCH), Need.NOTHING),
}


class Methods:
    def __init__(self, front: Front, supervisor: Supervisor, totals: Totals) -> None:
        self._front, self._supervisor, self._totals = front, supervisor, totals

    async def answer(self, path: str, payload: bytes) -> bytes:
        """The caller has checked the key."""
        if path == HEALTH_CHECK:
            reply = self._health(parse(health_pb2.HealthCheckRequest, payload))
        else:
            name = path.rpartition("/")[2]
            reply = await getattr(self, _TRITON_METHODS[name][1])(
                parse(getattr(messages, f"{name}Request"), payload)
            )
        return bytes(reply.SerializeToString())

    def _is_ready(self) -> bool:
        return not self._front.is_draining and self._supervisor.unready_reason() is None

    def _health(self, message: Any) -> Any:
        if message.service not in ("", SERVICE):
            raise errors.NotFoundError(f"unknown service; ask for '' or '{SERVICE}'")
        return health_pb2.HealthCheckResponse(status="SERVING" if self._is_ready() else "NOT_SERVING")

    async def _live(self, message: Any) -> Any:
        return messages.ServerLiveResponse(live=self._supervisor.health.dead_reason() is None)

    async def _ready(self, message: Any) -> Any:
        return messages.ServerReadyResponse(ready=self._is_ready())

    async def _model_ready(self, message: Any) -> Any:
        try:
            number = parse_version(message.name, message.version)
            await self._supervisor.check_ready(message.name, number)
        except errors.OpserveError:
            return messages.ModelReadyResponse(ready=False)
        return messages.ModelReadyResponse(ready=True)

    async def _metadata(self, message: Any) -> Any:
        return messages.ServerMetadataResponse(**descriptions.server())

    async def _model_metadata(self, message: Any) -> Any:
        described = descriptions.model(self._supervisor, await self._find(message), bool(message.version))
        return ParseDict(described, messages.ModelMetadataResponse(), ignore_unknown_fields=True)

    async def _model_config(self, message: Any) -> Any:
        version = await self._find(message)
        return messages.ModelConfigResponse(config=describe(version.model, version.config))

    async def _statistics(self, message: Any) -> Any:
        # Counts that other processes are handing over would be lost if the caller's leaving stopped this.
        await asyncio.shield(self._totals.collect(self._supervisor))
        number = parse_version(message.name, message.version)
        models = await descriptions.served(self._supervisor, message.name, number)
        return messages.ModelStatisticsResponse(model_stats=statistics(self._totals, models))

    async def _index(self, message: Any) -> Any:
        return messages.RepositoryIndexResponse(models=descriptions.index(self._supervisor, message.ready))

    async def _load(self, message: Any) -> Any:
        config, files = load_arguments(parameters_of(message.parameters), _file)
        # A load or an unload that has begun runs to its end even if the caller leaves, as over HTTP.
        await asyncio.shield(self._supervisor.control.load(message.model_name, config, files))
        return messages.RepositoryModelLoadResponse()

    async def _unload(self, message: Any) -> Any:
        with_dependents = parameters_of(message.parameters).get("unload_dependents") is True
        await asyncio.shield(self._supervisor.control.unload(message.model_name, with_dependents))
        return messages.RepositoryModelUnloadResponse()

    async def _find(self, message: Any) -> Version:
        return await self._supervisor.find(message.name, parse_version(message.name, message.version))


def _file(name: str, content: Any) -> bytes:
    if not isinstance(content, bytes):
        raise errors.InvalidError(f"the parameter '{name}' must be a bytes_param")
    return content

"""The server as a whole: health, devices, metrics and statistics."""

from fastapi import Request, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from opserve.runtime.core import errors
from opserve.service.access import Need
from opserve.service.http.bodies import compressed_response, front_of, json_response
from opserve.service.http.routes.common import Routes, supervisor_of, target_of
from opserve.service.metrics.exposition import Scrape
from opserve.service.metrics.statistics import statistics
from opserve.service.metrics.totals import Totals
from opserve.service.protocol import descriptions

route = Routes("server")

LIVE_PATH = "/v2/health/live"


def liveness(dead_reason: str | None) -> Response:
    if dead_reason:
        return json_response({"error": dead_reason, "live": False}, 503)
    return json_response({"live": True})


async def _totals(request: Request) -> Totals:
    totals: Totals = request.app.state.totals
    await totals.collect(supervisor_of(request))
    return totals


def _unready(content: dict[str, object], status: int = 503) -> Response:
    response = json_response(content | {"ready": False}, status)
    response.headers["retry-after"] = "1"
    return response


@route("GET", "/v2/", Need.API, hidden=True)
@route("GET", "/v2", Need.API)
async def server_metadata() -> Response:
    return json_response(descriptions.server())


@route("GET", LIVE_PATH, Need.NOTHING)
async def live(request: Request) -> Response:
    return liveness(supervisor_of(request).health.dead_reason())


@route("GET", "/v2/health/ready", Need.NOTHING)
async def ready(request: Request) -> Response:
    reason = (
        "the server is shutting down"
        if front_of(request).is_draining
        else supervisor_of(request).unready_reason()
    )
    return _unready({"error": reason}) if reason else json_response({"ready": True})


@route("GET", "M/ready", Need.NOTHING)
async def model_ready(request: Request) -> Response:
    return await _readiness(request, {})


@route("GET", "/v1/models/{name}", Need.API)
async def v1_model(request: Request, name: str) -> Response:
    """KServe's v1 readiness, with the fields of OpenAI's model object."""
    return await _readiness(request, {"id": name, "object": "model", "created": 0, "owned_by": "opserve"})


async def _readiness(request: Request, more: dict[str, object]) -> Response:
    name, number = target_of(request)
    # Anyone may ask, so the reply leaves out the cause of a failure.
    try:
        await supervisor_of(request).check_ready(name, number)
    except errors.NotFoundError:
        return _unready({"name": name, "error": f"model '{name[:256]}' is not served"}, 404)
    except errors.OpserveError:
        return _unready({"name": name, "error": f"model '{name[:256]}' is not ready"})
    return json_response({"name": name, "ready": True} | more)


@route("GET", "/v2/devices", Need.API)
async def devices(request: Request) -> Response:
    """`models` are those open on the device now; others open when they are called."""
    supervisor, totals = supervisor_of(request), await _totals(request)
    listed = []
    for each in supervisor.devices:
        device, status = each.device, each.status
        resident = filter(None, map(supervisor.catalog.by_key, status.resident))
        listed.append(
            {
                "name": device.name,
                "provider": status.provider,
                "pid": each.pid,
                "state": each.state,
                "queue_depth": totals.queue_depth(device.name),
                "models": sorted({model.name for model in resident}),
                "threads": device.threads,
                "cores": device.cores,
                "restarts": each.restarts,
                "busy_seconds": totals.busy_seconds[device.name],
                "memory_bytes": status.memory_bytes,
                "memory_total_bytes": status.memory_total_bytes,
                "memory_budget_bytes": each.settings.memory_budget_bytes,
                "utilization": status.utilization,
                "reduced_precision": device.reduced_precision,
                "timing": device.timing,
            }
        )
    return json_response({"devices": listed})


@route("GET", "/metrics", Need.API)
async def metrics(request: Request) -> Response:
    scrape = Scrape(supervisor_of(request), await _totals(request))
    return await compressed_response(request, scrape.render(), CONTENT_TYPE_PLAIN_0_0_4)


@route("GET", "M/stats", Need.API)
@route("GET", "/v2/models/stats", Need.API)
async def model_statistics(request: Request) -> Response:
    totals = await _totals(request)
    name, number = target_of(request) if request.path_params else (None, None)
    return json_response(
        {"model_stats": statistics(totals, await descriptions.served(supervisor_of(request), name, number))}
    )

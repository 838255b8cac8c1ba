"""A version's tuning: its tolerance, its candidate builds, and a search on demand."""

import asyncio

import msgspec
from fastapi import Request, Response

from opserve.runtime.core.errors import InvalidError
from opserve.service.access import Need
from opserve.service.http import decoding
from opserve.service.http.bodies import json_response
from opserve.service.http.routes import strict
from opserve.service.http.routes.common import Routes, Served, supervisor_of
from opserve.service.http.routes.examples import SampleRequest

route = Routes("tuning")


class ToleranceChange(msgspec.Struct):
    """Null goes back to the server's default."""

    tolerance: float | msgspec.UnsetType | None = msgspec.UNSET


class TuningSamples(msgspec.Struct):
    requests: list[SampleRequest] = msgspec.field(default_factory=list)


@route("GET", "M/tuning", Need.API)
async def tuning(request: Request, served: Served) -> Response:
    """The tolerance, and each candidate's speed-up and error. `serving` marks the one in use on a device."""
    return json_response(await supervisor_of(request).tuner.report(served))


@route("PATCH", "M/tuning", Need.ADMIN, ToleranceChange)
async def change_tolerance(request: Request, served: Served) -> Response:
    """Sets the error that a faster build may have. A lower tolerance takes effect before the reply."""
    tolerance = (await strict.read_json(request, ToleranceChange)).tolerance
    if tolerance is msgspec.UNSET:
        raise InvalidError('the body has no tolerance; expected one such as {"tolerance": 0.02}')
    await supervisor_of(request).tuner.set_tolerance(served, tolerance)
    return await tuning(request, served)


@route("POST", "M/tuning", Need.ADMIN, TuningSamples)
async def tune(request: Request, served: Served) -> Response:
    """Searches now, on the requests or else on samples of live traffic. Replies once the winner serves."""
    body = await strict.read_json(request, TuningSamples, None)
    samples = await asyncio.to_thread(lambda: [decoding.read_body(each).inputs for each in body.requests])
    await supervisor_of(request).tuner.tune(served, samples)
    return await tuning(request, served)

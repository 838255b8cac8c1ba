"""A version's batching, which can change while it serves."""

from typing import Any

import msgspec
from fastapi import Request, Response

from runtime.models.model import Batching
from service.access import Need
from service.http import bodies
from service.http.bodies import json_response
from service.http.routes.common import Routes, Served, runtime_of

route = Routes("settings")


@route("GET", "M/batching", Need.API)
async def batching(served: Served) -> Response:
    """`merging` says whether requests share runs, and `reason` why."""
    model = served.model
    merging, reason = model.merging()
    padding = merging and model.confirmed and model.rows.padding is not None
    facts = {
        "merging": merging,
        "reason": reason,
        "padding": padding,
        "fixed_batch_size": model.rows.fixed_rows,
    }
    return json_response(msgspec.structs.asdict(model.batching) | facts)


@route("PATCH", "M/batching", Need.ADMIN, Batching)
async def change_batching(request: Request, served: Served) -> Response:
    """Takes effect at the next batch. A `max_batch_size` of null lets the measured cost decide."""
    fields = await bodies.read_json(request, dict[str, Any])
    # What GET adds may be sent back with the rest.
    changes = {
        field: int(value) if isinstance(value, float) and value.is_integer() else value
        for field, value in fields.items()
        if field not in ("merging", "reason", "padding", "fixed_batch_size")
        and (value is not None or field == "max_batch_size")
    }
    await runtime_of(request).library.change(served, "batching", changes)
    return await batching(served)

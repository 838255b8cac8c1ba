"""Rollouts: which versions get a model's unversioned requests, and what its shadow has shown."""

import math
from typing import Any

import msgspec
from fastapi import Request, Response
from msgspec import UNSET, UnsetType

from opserve.runtime.core.traffic import Shadow, Weights
from opserve.runtime.serving.shadows import ShadowFigures
from opserve.service.access import Need
from opserve.service.http.bodies import json_response
from opserve.service.http.routes import strict
from opserve.service.http.routes.common import Routes, supervisor_of
from opserve.service.metrics.totals import Totals
from opserve.service.protocol import interfaces

route = Routes("traffic")

# JSON has no infinity, and a null would read as "not measured".
_INFINITE_ERROR = 1e308


class TrafficChange(msgspec.Struct):
    """A field that is left out stays as it is."""

    weights: Weights | UnsetType | None = UNSET
    shadow: Shadow | UnsetType | None = UNSET


@route("GET", "/v2/models/{name}/traffic", Need.API)
async def traffic(request: Request, name: str) -> Response:
    return await _described(request, await supervisor_of(request).rollouts.find(name))


@route("PATCH", "/v2/models/{name}/traffic", Need.ADMIN, TrafficChange)
async def change_traffic(request: Request, name: str) -> Response:
    """Shares, promotes, rolls back or shadows. `null` weights give all requests to the newest version."""
    rollouts, change = supervisor_of(request).rollouts, await strict.read_json(request, TrafficChange)
    fields = {field: value for field, value in msgspec.structs.asdict(change).items() if value is not UNSET}
    await rollouts.change(name := await rollouts.find(name), fields)
    return await _described(request, name)


async def _described(request: Request, name: str) -> Response:
    supervisor = supervisor_of(request)
    totals: Totals = request.app.state.totals
    if supervisor.registry.traffic(name).shadow:
        await totals.collect(supervisor)
    catalog, wanted = supervisor.catalog, supervisor.registry.traffic(name)
    default, comparison = catalog.get((name, None)), None
    if shadow := wanted.shadow:
        candidate = catalog.get((name, shadow.version))
        figures = totals.counts[candidate.model.key].shadow if candidate else None
        comparison = {"version": str(shadow.version)} | _comparison(figures or ShadowFigures())
    changes = {
        str(number): interfaces.changes(default.model, catalog.find(name, number).model)
        for number in catalog.versions(name)
        if default and number != default.model.version
    }
    return json_response(
        {
            "name": name,
            "weights": None if wanted.weights is None else _by_version(wanted.weights),
            "shadow": msgspec.to_builtins(shadow),
            "shares": _by_version(catalog.shares(name)),
            "default_version": str(default.model.version) if default else None,
            "changes": changes,
            "comparison": comparison,
        }
    )


def _by_version(values: dict[int, float]) -> dict[str, float]:
    return {str(number): int(value) if value % 1 == 0 else value for number, value in sorted(values.items())}


def _comparison(figures: ShadowFigures) -> dict[str, Any]:
    compared, answers = figures.comparison, figures.comparison.answers
    error = compared.error if math.isfinite(compared.error) else _INFINITE_ERROR
    return {
        "against": [str(number) for number in figures.against],
        "requests": answers + figures.failures,
        "failures": figures.failures,
        "last_failure": figures.last_failure,
        "dropped": figures.dropped,
        "error": error if answers else None,
        "lowest_cosine": compared.lowest_cosine,
        "top1_agreement": compared.top1_agreement,
        "serving_run_ms": 1000 * figures.serving_seconds / answers if answers else None,
        "candidate_run_ms": 1000 * figures.candidate_seconds / answers if answers else None,
    }

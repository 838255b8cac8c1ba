"""Which op is slow: profiles, the plan and the graph."""

import asyncio
from typing import Annotated, Literal

from fastapi import Query, Request, Response

from opserve.runtime.core.conversions import CONVERSIONS
from opserve.runtime.lifecycle.version import Version
from opserve.runtime.profiling import comparison, drawing, report
from opserve.runtime.profiling.report import Profile, Source
from opserve.service.access import Need
from opserve.service.http.bodies import json_response
from opserve.service.http.routes.common import Routes, Served, supervisor_of, target_of
from opserve.service.http.routes.examples import SampleRequest, read_example
from opserve.service.protocol.request import parse_version

route = Routes("profiles")

ProfileFormat = Annotated[
    Literal["json", "chrome"], Query(description="`chrome` is a trace that Perfetto opens")
]
ProfileSource = Annotated[
    Source, Query(description="Samples of live traffic, or the latest measurement made with POST")
]
Baseline = Annotated[str | None, Query(description="Another version to compare with, op by op")]


async def _baseline(request: Request, served: Version, compare: str) -> Version:
    return await supervisor_of(request).find(served.base.name, parse_version(served.base.name, compare))


async def _respond(
    request: Request,
    served: Version | None,
    profile: Profile,
    format: str,
    baseline: tuple[Version, Profile] | None,
) -> Response:
    """`served` is None for the profile of layout conversions."""
    if format == "chrome":
        return json_response(await asyncio.to_thread(report.chrome_trace, profile.runs))
    summary = await supervisor_of(request).profiler.summary(served, profile)
    if baseline:
        compared = comparison.compare(profile, baseline[1])
        summary["comparison"] = {"baseline_version": str(baseline[0].base.version), **compared}
    subject = served.base if served else CONVERSIONS
    return json_response({"model": subject.name, "version": str(subject.version), **summary})


@route("GET", "M/profile", Need.API)
async def profile(
    request: Request,
    format: ProfileFormat = "json",
    compare: Baseline = None,
    device: str | None = None,
    source: ProfileSource = "live",
) -> Response:
    """The latest samples of live traffic, or the latest measurement, by op type and by node."""
    supervisor, (name, number) = supervisor_of(request), target_of(request)
    if name == CONVERSIONS.name and not compare:
        return await _respond(request, None, supervisor.profiler.conversions(source, device), format, None)
    served = await supervisor.find(name, number)
    other = await _baseline(request, served, compare) if compare else None
    baseline = (other, supervisor.profiler.latest(other, source, device)) if other else None
    return await _respond(
        request, served, supervisor.profiler.latest(served, source, device), format, baseline
    )


@route("POST", "M/profile", Need.ADMIN, SampleRequest)
async def measure(
    request: Request,
    served: Served,
    runs: Annotated[int, Query(ge=1, le=1000)] = 20,
    format: ProfileFormat = "json",
    compare: Baseline = None,
    device: str | None = None,
) -> Response:
    """Measures the request in the body now; with no body, the example or generated inputs."""
    profiler, inputs = supervisor_of(request).profiler, await read_example(request, served)
    if not compare:
        measured = await profiler.measure(served, inputs, runs, device)
        return await _respond(request, served, measured, format, None)
    other = await _baseline(request, served, compare)
    measured, baseline = await profiler.measure_both(served, other, inputs, runs, device)
    return await _respond(request, served, measured, format, (other, baseline))


@route("GET", "M/plan", Need.API)
async def plan(request: Request, served: Served, device: str | None = None) -> Response:
    """The optimised nodes in order, where each runs, sizes, and where load time went."""
    return json_response(await supervisor_of(request).profiler.plan(served, device))


@route("GET", "M/graph", Need.API)
async def graph(
    request: Request,
    served: Served,
    format: Literal["json", "dot", "svg"] = "json",
    device: str | None = None,
    source: ProfileSource = "live",
) -> Response:
    """The plan as a picture, coloured by time."""
    profiler = supervisor_of(request).profiler
    timed = profiler.latest(served, source, device)
    planned = await profiler.plan(
        served, device or (None if served.base.pipeline else timed.device.partition(",")[0])
    )
    summary = report.summarize(timed.runs, source=source)
    if format == "json":
        return json_response(drawing.graph_json(planned, summary))
    draw, media_type = (
        (drawing.graph_svg, "image/svg+xml") if format == "svg" else (drawing.graph_dot, "text/vnd.graphviz")
    )
    return Response(await asyncio.to_thread(draw, planned, summary), media_type=media_type)

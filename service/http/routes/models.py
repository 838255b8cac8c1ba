"""Models: listing, upload, removal, export, and the new versions that can be made from one."""

import asyncio
import functools
import json
from collections.abc import Iterator
from typing import Annotated, Any, BinaryIO
from urllib.parse import quote

import msgspec
from fastapi import Query, Request, Response
from starlette.responses import StreamingResponse

from opserve.runtime.core import errors
from opserve.runtime.core.model import Pipeline
from opserve.runtime.core.variants import (
    DEFAULT_TOLERANCE,
    InputSteps,
    OutputSteps,
    PerChannel,
    parse_adaptation,
)
from opserve.runtime.lifecycle.version import Version
from opserve.service.access import Need
from opserve.service.http import bodies, decoding
from opserve.service.http.bodies import json_response
from opserve.service.http.routes import strict
from opserve.service.http.routes.common import FILE, Promote, Routes, Served, supervisor_of, target_of
from opserve.service.http.routes.examples import SampleRequest
from opserve.service.protocol import descriptions, interfaces

route = Routes("models")

NewName = Annotated[
    str | None, Query(alias="name", description="Publish under this name instead of the model's own")
]
Force = Annotated[bool, Query(description="Delete even what the weights or a pipeline need")]


class InputAdaptation(InputSteps):
    """`std` is another name for `deviation`. `name` is for an entry of a list."""

    std: PerChannel | None = None
    name: str | None = None


class OutputAdaptation(OutputSteps):
    name: str | None = None


class AdaptationBody(msgspec.Struct):
    """Every form that `parse_adaptation` takes."""

    inputs: dict[str, InputAdaptation] | list[InputAdaptation] = msgspec.field(default_factory=dict)
    outputs: dict[str, OutputAdaptation] | list[OutputAdaptation] = msgspec.field(default_factory=dict)


class Calibration(msgspec.Struct):
    requests: list[SampleRequest]
    tolerance: Annotated[float, msgspec.Meta(ge=0)] | None = DEFAULT_TOLERANCE


def _published(request: Request, version: Version) -> dict[str, Any]:
    """Describes a new version, and how it differs from the one that served until it came."""
    supervisor, model = supervisor_of(request), version.base
    earlier = [number for number in supervisor.catalog.versions(model.name) if number != model.version]
    shares = supervisor.catalog.shares(model.name)
    is_newest_served = supervisor.registry.traffic(model.name).weights is None
    other = max(earlier, default=None) if is_newest_served else next(iter(shares), None)
    changes = (
        [] if other is None else interfaces.changes(supervisor.catalog.find(model.name, other).model, model)
    )
    return descriptions.model(supervisor, version, False) | {
        "version": str(model.version),
        "promoted": model.version in shares,
        "compared_with": None if other is None else str(other),
        "changes": changes,
    }


@route("GET", "/v2/models", Need.API)
async def list_models(request: Request) -> Response:
    supervisor = supervisor_of(request)
    listed = descriptions.versions(supervisor)
    shares_of = functools.cache(supervisor.catalog.shares)
    for described, entry in zip(listed, supervisor.registry, strict=True):
        described["source"] = entry.origin
        described["share"] = shares_of(entry.name).get(entry.number, 0)
        if entry.loaded:
            model = entry.loaded.model
            described["platform"] = "ensemble" if model.pipeline else "onnxruntime_onnx"
            described["size_bytes"] = entry.loaded.original.size_bytes if entry.loaded.original else 0
            described["merging"] = model.merging()[0]
            described["resident_on"] = [
                each.device.name for each in supervisor.devices if model.key in each.status.resident
            ]
    return json_response({"models": listed})


@route("GET", "M", Need.API)
async def model_metadata(request: Request, served: Served) -> Response:
    """Without a version, describes the default one. While weights are set, `version` says which that is."""
    supervisor = supervisor_of(request)
    described = descriptions.model(supervisor, served, "version" in request.path_params)
    if supervisor.registry.traffic(served.base.name).weights is not None:
        described["version"] = str(served.base.version)
    return json_response(described)


@route("GET", "M/config", Need.API)
async def model_config(served: Served) -> Response:
    return json_response(descriptions.config_json(served))


@route("PUT", "M", Need.ADMIN, FILE)
async def upload(request: Request, promote: Promote = True) -> Response:
    """Takes an .onnx or .ort file, or a zip or tar. Answers once the version is stored and serving."""
    supervisor = supervisor_of(request)
    try:
        name, number = target_of(request)
    except errors.NotFoundError:
        raise errors.InvalidError("a version is a whole number from 1 up") from None
    supervisor.uploads.writable(name)  # A bad name is refused before the body is read.
    async with supervisor.scratch.temporary() as folder:
        await bodies.save(request, folder / "upload")
        version = await supervisor.uploads.add(name, number, folder / "upload", promote=promote)
        return json_response(_published(request, version))


@route("DELETE", "/v2/pipelines/{name}", Need.ADMIN, hidden=True)
@route("DELETE", "M", Need.ADMIN)
async def delete(request: Request, force: Force = False) -> Response:
    """Removes one version, or all, from service and from the store."""
    name, number = target_of(request)
    deleted = await supervisor_of(request).uploads.delete(name, number, force)
    return json_response({"name": name, "deleted": [str(each) for each in deleted]})


@route("GET", "M/export", Need.ADMIN)
async def export(request: Request, served: Served) -> Response:
    """One archive, with settings and a pipeline's models, that another server's PUT accepts."""
    supervisor = supervisor_of(request)
    async with supervisor.scratch.temporary() as folder:
        archive = await supervisor.exports.write(served, folder)
        # The open file outlives its folder, so nothing is left behind however the download ends.
        size_bytes, file = archive.stat().st_size, archive.open("rb")
    filename = quote(f"{served.base.name}-{served.base.version}.zip")
    headers = {"content-length": str(size_bytes), "content-disposition": f'attachment; filename="{filename}"'}
    return StreamingResponse(_chunks(file), headers=headers, media_type="application/zip")


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 20):
            yield chunk


@route("PUT", "/v2/pipelines/{name}", Need.ADMIN, Pipeline)
async def define_pipeline(request: Request, name: str, promote: Promote = True) -> Response:
    """Each step maps its model's tensor names to the pipeline's. It is then called like any model."""
    pipeline = await strict.read_json(request, Pipeline)
    return json_response(
        _published(request, await supervisor_of(request).uploads.define_pipeline(name, pipeline, promote))
    )


@route("POST", "M/weights", Need.ADMIN, FILE)
async def replace_weights(
    request: Request, served: Served, new_name: NewName = None, promote: Promote = True
) -> Response:
    """A new version with weights replaced, by name, from a safetensors or npz file."""
    supervisor = supervisor_of(request)
    async with supervisor.scratch.temporary() as folder:
        await bodies.save(request, folder / "weights")
        version = await supervisor.variants.replace_weights(
            served, new_name or served.base.name, folder / "weights", promote
        )
    return json_response(_published(request, version))


@route("POST", "M/adapt", Need.ADMIN, AdaptationBody)
async def adapt(
    request: Request, served: Served, new_name: NewName = None, promote: Promote = True
) -> Response:
    """A new version with input steps and top-k compiled into its graph."""
    steps = parse_adaptation(await strict.read_json(request, dict[str, Any]))
    version = await supervisor_of(request).variants.adapt(
        served, new_name or served.base.name, steps, promote
    )
    return json_response(_published(request, version))


@route("POST", "M/quantize", Need.ADMIN, Calibration)
async def quantize(
    request: Request, served: Served, new_name: NewName = None, promote: Promote = True
) -> Response:
    """Static INT8, calibrated on the requests. A version is published only if within tolerance and faster."""
    body = await strict.read_json(request, Calibration, None)
    samples = await asyncio.to_thread(lambda: [decoding.read_body(each).inputs for each in body.requests])
    tolerance = DEFAULT_TOLERANCE if body.tolerance is None else body.tolerance
    report, version = await supervisor_of(request).variants.quantize(
        served, new_name or served.base.name, samples, tolerance, promote
    )
    published = _published(request, version) if version else {"name": served.base.name, "version": None}
    # Only the standard encoder can write an infinite error.
    return Response(json.dumps(published | msgspec.structs.asdict(report)), media_type="application/json")

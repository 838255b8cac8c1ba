"""A version's batching, which can change while it serves."""

import dataclasses
from typing import Annotated, Any

import msgspec
from fastapi import Request, Response

from opserve.runtime.batching import trimming
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Batching, Model
from opserve.runtime.lifecycle.version import Version
from opserve.service.access import Need
from opserve.service.http.bodies import json_response
from opserve.service.http.routes import strict
from opserve.service.http.routes.common import Routes, Served, supervisor_of

route = Routes("settings")

_READ_ONLY = msgspec.Meta(extra_json_schema={"readOnly": True})


class BatchingReport(Batching, frozen=True):
    """The settings, and the read-only facts that follow from them and from the model."""

    merging: Annotated[bool, _READ_ONLY] = False
    reason: Annotated[str, _READ_ONLY] = ""
    padding: Annotated[bool, _READ_ONLY] = False
    padding_reason: Annotated[str, _READ_ONLY] = ""
    trimming: Annotated[bool, _READ_ONLY] = False
    trimming_reason: Annotated[str, _READ_ONLY] = ""
    fixed_batch_size: Annotated[int | None, _READ_ONLY] = None


def _report(model: Model) -> BatchingReport:
    merging, reason = model.merging()
    unpadded, untrimmed = trimming.padding_refusal(model), trimming.refusal(model)
    return BatchingReport(
        **msgspec.structs.asdict(model.batching),
        merging=merging,
        reason=reason,
        padding=not unpadded,
        padding_reason=unpadded or "positions that the mask turns off cannot change an answer",
        trimming=not untrimmed,
        trimming_reason=untrimmed or _trimmed_when(model),
        fixed_batch_size=model.rows.fixed_rows,
    )


def _trimmed_when(model: Model) -> str:
    reason = "each row runs at its real length"
    if kept := model.rows.padding and model.rows.padding.output_axes:
        names = ", ".join(f"'{name}'" for name in kept)
        return f"{reason}, unless the request asks for an output with the length axis ({names})"
    return reason


@route("GET", "M/batching", Need.API)
async def batching(served: Served) -> Response:
    """`merging` says whether requests share runs, and `reason` why."""
    return json_response(_report(served.run_by()))


@route("PATCH", "M/batching", Need.ADMIN, BatchingReport)
async def change_batching(request: Request, served: Served) -> Response:
    """Takes effect at the next batch. A `max_batch_size` of null lets the measured cost decide."""
    fields = await strict.read_json(request, dict[str, Any])
    facts = {field: fields.pop(field) for field in list(fields) if field not in Batching.__struct_fields__}
    changes = {
        field: int(value) if isinstance(value, float) and value.is_integer() else value
        for field, value in fields.items()
        if value is not None or field == "max_batch_size"
    }
    if facts:
        _check_read_only(facts, changes, served)
    await supervisor_of(request).settings_editor.change(served, "batching", changes)
    return await batching(served)


def _check_read_only(facts: dict[str, Any], changes: dict[str, Any], served: Version) -> None:
    """A reply of GET may be sent back with its read-only fields as they were.

    They then describe the version as it is now or, if an older reply is being restored, as it will be.
    """
    refused = list(facts)
    if changes:
        settings = msgspec.structs.replace(served.settings, batching=served.settings.batching | changes)
        changed = dataclasses.replace(served, settings=settings)
        reports = _report(served.run_by()), _report(changed.run_by())
        differing = ([field for field in facts if facts[field] != getattr(each, field)] for each in reports)
        refused = min(differing, key=len)
    if refused:
        raise InvalidError(
            f"the field '{refused[0]}' is read-only: it follows from the model and its settings, so leave it "
            f"out; the fields that can be changed are {', '.join(Batching.__struct_fields__)}"
        )

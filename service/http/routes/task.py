"""A version's task settings, which can change while it serves."""

from typing import Annotated, Any

import msgspec
from fastapi import Request, Response

from opserve.runtime.core import images
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Model
from opserve.runtime.core.tasks import TaskKind, TaskSettings
from opserve.runtime.lifecycle.version import configured
from opserve.runtime.serving import texts
from opserve.service.access import Need
from opserve.service.http.bodies import json_response
from opserve.service.http.routes import strict
from opserve.service.http.routes.common import Routes, Served, supervisor_of

route = Routes("settings")

_READ_ONLY = msgspec.Meta(extra_json_schema={"readOnly": True})


class TaskReport(TaskSettings, frozen=True, kw_only=True):
    """The values in effect, and the read-only facts about them."""

    kind: Annotated[TaskKind, _READ_ONLY] = "tensors"
    sources: Annotated[dict[str, str], _READ_ONLY] = msgspec.field(default_factory=dict)
    problem: Annotated[str, _READ_ONLY] = ""


def _report(model: Model) -> dict[str, Any]:
    report = {field: getattr(model.task, field) for field in TaskReport.__struct_fields__}
    return report | {"problem": model.task.problem or texts.embedding_problem(model)}


@route("GET", "M/task", Need.API)
async def task(served: Served) -> Response:
    """`sources` says where each value came from, and `problem` why texts or images cannot be answered."""
    return json_response(_report(served.model))


@route("PATCH", "M/task", Need.ADMIN, TaskReport)
async def change_task(request: Request, served: Served) -> Response:
    """Applies to the calls that begin after the reply. A null gives a value back to the model's files."""
    fields, before = await strict.read_json(request, dict[str, Any]), _report(served.model)
    changes = {field: fields.pop(field) for field in TaskSettings.__struct_fields__ if field in fields}
    # A reply of GET may be sent back whole, so only another kind is refused.
    if fields.get("kind", before["kind"]) != before["kind"] or (fields and not changes):
        raise InvalidError(
            f"the fields {', '.join(fields)} are read-only: they follow from the model and its settings; "
            f"the fields that can be changed are {', '.join(TaskSettings.__struct_fields__)}"
        )
    if fields:
        changes = {field: value for field, value in changes.items() if value != before[field]}
    if changes.get("image") is not None:
        settings = msgspec.structs.replace(served.settings, task=served.settings.task | changes)
        model = configured(served.base, settings)
        images.check_image_fields(changes["image"])
        images.image_settings(model.task.image or {}, model.inputs)
    await supervisor_of(request).settings_editor.change(served, "task", changes)
    return await task(served)

"""A version's state setting, and its open sequences."""

import asyncio
import time
from typing import Annotated

import msgspec
import numpy as np
from fastapi import Request, Response

from opserve.runtime.core.errors import NotFoundError
from opserve.runtime.core.model import State, StateLink
from opserve.runtime.core.request import SequenceId
from opserve.runtime.core.tensors import Shape, StoredTensor, Tensor
from opserve.runtime.lifecycle.version import Version
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.sequences import zeros
from opserve.service.access import Need
from opserve.service.http import bodies, decoding, encoding
from opserve.service.http.bodies import json_response
from opserve.service.http.routes import strict
from opserve.service.http.routes.common import Routes, Served, supervisor_of
from opserve.service.protocol import reading, writing
from opserve.service.protocol.request import check_counts

route = Routes("settings")


class Initial(msgspec.Struct):
    data: msgspec.Raw
    shape: Shape | None = None


class StateLinkBody(msgspec.Struct):
    """`initial` is a number for every element, the values as a list, or an object with `shape` and `data`."""

    input: str
    output: str
    initial: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class StateSetting(msgspec.Struct):
    state: list[StateLinkBody]
    idle_seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)] | None = None


@route("GET", "M/state", Need.ADMIN)
async def state(request: Request, served: Served) -> Response:
    """The setting, and the open sequences."""
    setting, now = served.model.state or State(), time.monotonic()
    sequences = supervisor_of(request).sequences.of(served.base)
    return json_response(
        {
            "state": [
                {
                    "input": link.input,
                    "output": link.output,
                    "initial": {
                        "shape": link.initial.shape,
                        "data": msgspec.Raw(writing.write(link.initial)),
                    },
                }
                for link in setting.links
            ],
            "idle_seconds": setting.idle_seconds,
            "sequences": [
                {"sequence_id": sequence_id, "steps": each.steps, "idle_seconds": now - each.used_at}
                for sequence_id, each in sequences.items()
            ],
        }
    )


@route("PUT", "M/state", Need.ADMIN, StateSetting)
async def set_state(request: Request, served: Served) -> Response:
    """Names the outputs that are fed back as inputs within a `sequence_id`. An empty list turns that off."""
    body, binder = (
        await strict.read_json(request, StateSetting, bodies.MAX_EXAMPLE_BYTES),
        Binder(served.base),
    )
    check_counts(len(body.state), 0)
    links = await asyncio.to_thread(
        tuple, (StateLink(link.input, link.output, _initial(link, binder)) for link in body.state)
    )
    setting = msgspec.structs.replace(served.base.state or State(), links=links)
    if body.idle_seconds:
        setting = msgspec.structs.replace(setting, idle_seconds=body.idle_seconds)
    await supervisor_of(request).settings_editor.change(served, "state", setting)
    return await state(request, served)


@route("GET", "M/state/{sequence_id}", Need.ADMIN)
async def sequence_state(request: Request, served: Served, sequence_id: str) -> Response:
    """A sequence's state, as the inputs of its next step."""
    sequence = supervisor_of(request).sequences.find(served.base.name, _open_id(request, served, sequence_id))
    return Response(
        await asyncio.to_thread(encoding.encode_request, sequence.tensors), media_type="application/json"
    )


@route("DELETE", "M/state/{sequence_id}", Need.ADMIN)
async def end_sequence(request: Request, served: Served, sequence_id: str) -> Response:
    await supervisor_of(request).sequences.end(served.base.name, _open_id(request, served, sequence_id))
    return json_response({"ended": sequence_id})


def _open_id(request: Request, served: Version, text: str) -> SequenceId:
    """A path cannot say whether an id is a number, so both readings are tried."""
    for sequence_id in (int(text), text) if text.isdecimal() and len(text) <= 20 else (text,):
        if supervisor_of(request).sequences.is_open(served.base.name, sequence_id):
            return sequence_id
    raise NotFoundError(f"model '{served.base.name}' has no open sequence '{text[:256]}'")


def _initial(link: StateLinkBody, binder: Binder) -> StoredTensor:
    spec, text = binder.input_spec(link.input), bytes(link.initial)
    blank = zeros(spec)
    if text in (b"", b"null", b'"zeros"'):
        return blank
    if text.startswith(b"{"):
        strict.check_fields(text, Initial)
        given = decoding.parse_json(text, msgspec.json.Decoder(Initial, strict=False))
        return StoredTensor.copy(
            reading.read(
                spec.name,
                spec.datatype,
                blank.shape if given.shape is None else given.shape,
                bytes(given.data),
            )
        )
    if text.startswith(b"["):
        return StoredTensor.copy(reading.read(spec.name, spec.datatype, blank.shape, text))
    return StoredTensor.copy(
        Tensor.of(
            spec.name, np.broadcast_to(reading.read(spec.name, spec.datatype, (), text).array(), blank.shape)
        )
    )

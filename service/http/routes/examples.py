"""A version's example request."""

import asyncio
from typing import Any

from fastapi import Request, Response

from opserve.runtime.core import examples
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import StoredTensor, Tensor
from opserve.runtime.lifecycle.version import Version
from opserve.service.access import Need
from opserve.service.http import bodies, compression, decoding, encoding
from opserve.service.http.routes import strict
from opserve.service.http.routes.batching import batching
from opserve.service.http.routes.common import Routes, Served, supervisor_of, target_of
from opserve.service.http.routes.inference import head_of

route = Routes("settings")


class SampleRequest(decoding.Body):
    """An inference request, of which only the input tensors are used."""

    # KServe's client writes this into every request.
    model_name: str | None = None


async def read_example(request: Request, served: Version) -> list[Tensor] | None:
    """Returns the inputs of the inference request in the body, or None if the body is empty."""
    head = head_of(request, target_of(request), bodies.MAX_EXAMPLE_BYTES)
    body = await bodies.read(request, head.max_bytes)

    def decode() -> list[Tensor]:
        coding = head.request_coding
        plain = compression.inflate(body, coding, head.max_bytes) if coding else body
        strict.check_fields(memoryview(plain)[: head.json_bytes], request.state.body_type)
        return decoding.decode(plain, head.json_bytes, served.base).inputs

    return None if bodies.is_blank(body) else await asyncio.to_thread(decode)


@route("PUT", "M/example", Need.ADMIN, SampleRequest)
async def set_example(request: Request, served: Served) -> Response:
    """Keeps a request for warm-up, for confirming that rows are independent, for profiles and the console."""
    inputs = await read_example(request, served)
    if inputs is None:
        raise InvalidError("the body is empty; expected an inference request")
    await supervisor_of(request).settings_editor.change(
        served, "example", [StoredTensor.copy(each) for each in inputs]
    )
    return await batching(served)


@route("GET", "M/example", Need.API)
async def example(served: Served) -> Response:
    """The stored example, or else generated inputs, as an inference request."""
    model, visible = served.base, [spec for spec in served.base.inputs if not spec.hidden]
    inputs: Any = served.settings.example
    if inputs is None and served.warm_up is not None and all(spec.model_shape is None for spec in visible):
        inputs = [each for each in served.warm_up if each.name in {spec.name for spec in visible}]
    if inputs is None:
        inputs = await asyncio.to_thread(next, examples.guesses(visible, model.rows), [])
    return Response(await asyncio.to_thread(encoding.encode_request, inputs), media_type="application/json")

"""Routes that change something refuse what they would not use: unknown queries, and unknown JSON fields."""

import asyncio
import functools
import operator
import re
from collections.abc import Awaitable, Callable
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec
from fastapi import Request, params
from fastapi.dependencies.utils import get_flat_params

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Buffer
from opserve.service.http import bodies, decoding

T = TypeVar("T")

_UNKNOWN_FIELD = re.compile(r".*?unknown field `(?P<name>.*?)`(?: - at `\$\.?(?P<place>[^`]*)`)?", re.DOTALL)


class _NoFields(msgspec.Struct):
    pass


def guard(body: type | None) -> Callable[[Request], Awaitable[None]]:
    """The dependency of a route that changes something. `body` is the type that the route declares."""

    async def check(request: Request) -> None:
        _check_queries(request)
        request.state.body_type = body or _NoFields
        if body is None:
            # A DELETE with {"version": 1} in its body must not remove every version.
            await read_json(request, _NoFields)

    return check


async def read_json(request: Request, kind: type[T], max_bytes: int | None = bodies.MAX_SETTING_BYTES) -> T:
    """Reads the body as `kind`, once its fields are all found in the type that the route declares."""
    text = memoryview(await bodies.read_json(request, msgspec.Raw, max_bytes))

    def parse() -> T:
        check_fields(text, request.state.body_type)
        return decoding.parse_json(text, msgspec.json.Decoder(kind, strict=False))

    return await asyncio.to_thread(parse)


def check_fields(text: Buffer, kind: type) -> None:
    """Refuses a field, at any depth, that `kind` does not have. Other faults are left to the real decoder."""
    decoder, fields_by_place = _checker(kind)
    try:
        decoding.parse_json(text, decoder)
    except InvalidError as error:
        if unknown := _UNKNOWN_FIELD.fullmatch(str(error)):
            place = unknown["place"] or ""
            known = fields_by_place.get(re.sub(r"\[.*?\]", "", place), [])
            raise InvalidError(
                f"unknown field '{unknown['name'][:256]}' in {place or 'the body'}; {_choice(known)}"
            ) from None


def _check_queries(request: Request) -> None:
    declared = get_flat_params(request.scope["route"].dependant)
    known = [each.alias for each in declared if isinstance(each.field_info, params.Query)]
    for name in request.query_params:
        if name not in known:
            raise InvalidError(f"unknown query parameter '{name[:256]}'; {_choice(known)}")
        if len(request.query_params.getlist(name)) > 1:
            raise InvalidError(f"the query parameter '{name}' is given more than once")


def _choice(known: list[str]) -> str:
    return f"the known ones are {', '.join(known)}" if known else "this route takes none"


@functools.cache
def _checker(kind: type) -> tuple[decoding.Decoder[Any], dict[str, list[str]]]:
    fields_by_place: dict[str, list[str]] = {}
    return msgspec.json.Decoder(_outline(kind, "", fields_by_place)), fields_by_place


def _outline(kind: Any, place: str, fields_by_place: dict[str, list[str]]) -> Any:
    """Copies a type so that its structs forbid unknown fields, and leave values such as tensors unread."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _outline(arguments[0], place, fields_by_place)
    if origin:
        parts = tuple(_outline(each, place, fields_by_place) for each in arguments)
        return functools.reduce(operator.or_, parts) if origin in (Union, UnionType) else origin[parts]
    if not (isinstance(kind, type) and issubclass(kind, msgspec.Struct)):
        return kind
    fields: list[Any] = []
    for field in msgspec.structs.fields(kind):
        inner = f"{place}.{field.encode_name}".removeprefix(".")
        outline = _outline(field.type, inner, fields_by_place)
        outline = outline | None if inner in fields_by_place else msgspec.Raw
        fields.append((field.encode_name, outline) if field.required else (field.encode_name, outline, None))
    fields_by_place[place] = [field[0] for field in fields]
    return msgspec.defstruct(
        kind.__name__, fields, namespace={"__post_init__": _forget}, kw_only=True, forbid_unknown_fields=True
    )


def _forget(checked: msgspec.Struct) -> None:
    """Frees an object's values once it is checked. Many small objects take far more memory than text."""
    for name in checked.__struct_fields__:
        setattr(checked, name, None)

"""How the inputs and outputs of one version differ from those of another, as a caller would notice."""

from typing import Any

from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import TensorSpec


def changes(old: Model, new: Model) -> list[dict[str, Any]]:
    """`breaking` marks a change that can fail the old version's requests, or code that reads replies."""
    listed = []
    for side, olds, news in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        befores, afters = ({spec.name: spec for spec in specs if not spec.hidden} for specs in (olds, news))
        for name in befores | afters:
            before, after = befores.get(name), afters.get(name)
            if _form(before) != _form(after):
                listed.append(
                    {
                        "side": side,
                        "name": name,
                        "before": _form(before),
                        "after": _form(after),
                        "breaking": not (
                            _covers(after, before) if side == "input" else _keeps(before, after)
                        ),
                        "message": f"{side} '{name}' {_story(before, after)}",
                    }
                )
    return listed


def _covers(wide: TensorSpec | None, narrow: TensorSpec | None) -> bool:
    """Whether `wide` allows every tensor that `narrow` does, and its absence if `narrow` does."""
    if wide is None or narrow is None:
        return wide is not None and wide.optional
    if wide.datatype != narrow.datatype or (narrow.optional and not wide.optional):
        return False
    if wide.shape is None or narrow.shape is None:
        return wide.shape is None
    return len(wide.shape) == len(narrow.shape) and all(
        size in (-1, other) for size, other in zip(wide.shape, narrow.shape, strict=True)
    )


def _keeps(before: TensorSpec | None, after: TensorSpec | None) -> bool:
    return before is None or _covers(before, after)


def _form(spec: TensorSpec | None) -> dict[str, Any] | None:
    if spec is None:
        return None
    form = {"datatype": spec.datatype, "shape": None if spec.shape is None else list(spec.shape)}
    return form | {"optional": True} if spec.optional else form


def _story(before: TensorSpec | None, after: TensorSpec | None) -> str:
    if before and after:
        return f"was {_text(before)} and is now {_text(after)}"
    return f"is new: {_text(after)}" if after else "is gone"


def _text(spec: TensorSpec) -> str:
    shape = "of any rank" if spec.shape is None else list(spec.shape)
    return f"{'optional ' if spec.optional else ''}{spec.datatype} {shape}"

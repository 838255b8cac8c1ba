"""Symbolic sizes: an integer times a product of unknowns.

Anything that is not a product becomes a new unknown named by its operands, so equal expressions stay
equal. Two sizes that compare unequal may still coincide at run time; equal ones always do.
"""

import enum
import hashlib
import itertools
from dataclasses import dataclass, field
from typing import Any, TypeAlias

MAX_SIZE = 2**63
_MAX_UNKNOWNS = 64


class Trait(enum.IntFlag):
    """What an unknown inherits from the unknowns that it is computed from."""

    NONE = 0
    VARIES = 1  # Differs between a request run alone and the shared run.
    BY_DATA = 2  # Counts elements that pass a test.
    UNTRACED = 4  # Not known to follow from the sizes of the inputs.


@dataclass(frozen=True, order=True, slots=True)
class Unknown:
    key: bytes
    traits: int = field(compare=False)
    natural: bool = field(compare=False)  # Known to be a whole number, zero or more.
    op: str = field(compare=False)
    operands: tuple[object, ...] = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Product:
    factor: int
    unknowns: tuple[Unknown, ...]

    def __mul__(self, other: "Size") -> "Size":
        factor, unknowns = _split(other)
        if len(unknowns) > _MAX_UNKNOWNS or abs(factor) > MAX_SIZE:
            raise OverflowError("a size is squared without end")
        return _join(self.factor * factor, sorted(self.unknowns + unknowns))

    __rmul__ = __mul__


Size: TypeAlias = int | Product

_serials = itertools.count()


def _split(size: Size) -> tuple[int, tuple[Unknown, ...]]:
    return (size.factor, size.unknowns) if isinstance(size, Product) else (size, ())


def _join(factor: int, unknowns: list[Unknown]) -> Size:
    return Product(factor, tuple(unknowns)) if factor and unknowns else factor


def has(size: object, trait: Trait) -> bool:
    return isinstance(size, Product) and any(part.traits & trait.value for part in size.unknowns)


def varies(size: object) -> bool:
    return has(size, Trait.VARIES)


def is_natural(size: object) -> bool:
    if isinstance(size, Product):
        return size.factor > 0 and all(part.natural for part in size.unknowns)
    return isinstance(size, int) and size >= 0


def whole(value: Any) -> Any:
    """The value as an int if it is a whole float, since exporters compute sizes in either type."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def derived(op: str, *operands: object, natural: bool = True, traits: Trait = Trait.NONE) -> Product:
    """The result of a deterministic function that is not worth modelling."""
    inherited = traits.value
    names: list[object] = [op, natural]
    for operand in operands:
        if isinstance(operand, Product):
            names.append((operand.factor, [part.key for part in operand.unknowns]))
            for part in operand.unknowns:
                inherited |= part.traits
        else:
            names.append(operand)
    key = hashlib.blake2b(repr(names).encode(), digest_size=16).digest()
    return Product(1, (Unknown(key, inherited, natural, op, operands),))


def fresh(*sources: object, natural: bool = True, traits: Trait = Trait.UNTRACED) -> Product:
    """An unknown equal to no other, with the traits of `sources`."""
    return derived("fresh", next(_serials), *sources, natural=natural, traits=traits)


def operands_of(size: Size, op: str) -> tuple[object, ...]:
    """The operands of `size` if it is exactly one application of `op`."""
    factor, unknowns = _split(size)
    return unknowns[0].operands if factor == 1 and len(unknowns) == 1 and unknowns[0].op == op else ()


def _cancel(top: Size, bottom: Size) -> tuple[Size, Size]:
    (top_factor, above), (bottom_factor, below) = _split(top), _split(bottom)
    kept, left = list(above), []
    for part in below:
        if part in kept:
            kept.remove(part)
        else:
            left.append(part)
    if bottom_factor and top_factor % bottom_factor == 0:
        top_factor, bottom_factor = top_factor // bottom_factor, 1
    return _join(top_factor, kept), _join(bottom_factor, left)


def divide(top: Size, bottom: Size) -> Size | None:
    """The quotient, if the division is exact for every value of the unknowns."""
    top, bottom = _cancel(top, bottom)
    return top if bottom == 1 else None


def quotient(top: Size, bottom: Size) -> Size:
    """Integer division of sizes."""
    top, bottom = _cancel(top, bottom)
    if isinstance(top, int) and isinstance(bottom, int) and bottom:
        return top // bottom
    return top if bottom == 1 else derived("quotient", top, bottom)


def add(left: Size, right: Size) -> Size:
    (left_factor, left_unknowns), (right_factor, right_unknowns) = _split(left), _split(right)
    if left_unknowns == right_unknowns:
        return _join(left_factor + right_factor, list(left_unknowns))
    if left == 0 or right == 0:
        return right if left == 0 else left
    for total, change in ((left, right), (right, left)):
        terms = operands_of(total, "add")
        if change * -1 in terms:
            rest = terms[1 - terms.index(change * -1)]
            assert isinstance(rest, Size)
            return rest
    return derived("add", left, right, natural=is_natural(left) and is_natural(right))


def stretched(left: Size, right: Size) -> Size:
    """The size that broadcasting gives two sizes, in any run that succeeds."""
    if left == right or right == 1:
        return left
    if left == 1:
        return right
    for one, other in ((left, right), (right, left)):
        if isinstance(one, int) or other in operands_of(one, "stretch") or one in operands_of(other, "clamp"):
            return one
    return derived("stretch", *sorted((left, right), key=repr))


def clamped(size: Size, limit: int) -> Size:
    """The smaller of a size and a limit above 1, so the result is 1 only where `size` is."""
    return min(size, limit) if isinstance(size, int) else derived("clamp", size, limit)

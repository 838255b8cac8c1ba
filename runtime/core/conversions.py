"""Layout conversions wait in a device's queue beside inference, but belong to no model."""

import msgspec

from opserve.runtime.core.model import Identity

# Metrics and profiles show conversions under this name. No version is ever given the key 0.
CONVERSIONS = Identity(key=0, name="_reformat", version=1)


class Conversion(msgspec.Struct, frozen=True):
    """`channels` and `filters` are the real sizes of C and K. Without them, no stored value is padding.

    `align` holds (axis, multiple) pairs for the result, and `zero_point` is the value of padding.
    """

    source: str
    target: str
    channels: int | None = None
    bits: int | None = None
    zero_point: int | float = 0
    align: tuple[tuple[str, int], ...] = ()
    filters: int | None = None

"""What a model's graph says about its rows: the result of the independence proof."""

import msgspec


class PadPlan(msgspec.Struct, frozen=True):
    """How requests of different lengths may be padded with zeros to share a run.

    The axes are the length axis of each tensor that has one; `mask` is among the inputs.
    """

    mask: str
    input_axes: dict[str, int]
    output_axes: dict[str, int]


class RowPlan(msgspec.Struct, frozen=True):
    """Where each tensor's batch axis is, and whether rows can influence each other.

    An axis of None means that the tensor has none: such an input must be equal among merged requests,
    and such an output is the same for all of them. A request with an input that `input_axes` lacks
    runs alone. Where `independent` is false the axes are a best guess, for `mode: on`, and both maps
    are empty if replies could not be split even then.
    """

    independent: bool
    reason: str
    input_axes: dict[str, int | None] = {}
    output_axes: dict[str, int | None] = {}
    # The batch size that the export hard-wired, if any.
    fixed_rows: int | None = None
    padding: PadPlan | None = None

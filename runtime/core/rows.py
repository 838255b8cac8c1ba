"""What a model's graph says about its rows: the result of the independence proof."""

import msgspec

# The proof of padding bounds sums over positions, so it holds up to this length.
MAX_PADDED_LENGTH = 1 << 20


class PadPlan(msgspec.Struct, frozen=True):
    """How requests of different lengths may be padded to share a run.

    Where each row of `mask` is ones and then zeros, no output depends on how many zeros there are, nor
    on what the other inputs hold under them, except at those very positions of an output's length axis.
    The axes are the length axis of each tensor that has one; `mask` is among the inputs.
    """

    mask: str
    input_axes: dict[str, int]
    output_axes: dict[str, int]
    # Whether a trial has borne the proof out. Nothing is padded until then.
    confirmed: bool = False
    # Set where the other inputs must hold zeros under the mask: why a caller's own padding has to stay.
    trim_refusal: str = ""
    # Set where an output's masked positions change with the length: only masks of all ones may be padded.
    needs_full_mask: bool = False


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
    # Why there is no `padding`, although rows are independent.
    padding_refusal: str = ""
    # Rows are independent only in a request where these inputs agree on the size of their second axis.
    same_length: tuple[str, ...] = ()

    @property
    def pads(self) -> bool:
        return self.padding is not None and self.padding.confirmed

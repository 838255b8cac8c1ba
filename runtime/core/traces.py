"""The record of one profiled run: the time that each of its nodes took."""

from collections.abc import Mapping

import msgspec

from opserve.runtime.core.tensors import Array, Shape


class NodeTime(msgspec.Struct, array_like=True, gc=False):
    """One call of a node, or with `calls` above 1 the sum of several, which starts with the first.

    `self_us` leaves out the nodes of its subgraphs, which have records of their own at `depth` + 1.
    """

    name: str
    op_type: str
    provider: str
    start_us: int
    duration_us: int
    self_us: int
    depth: int = 0
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    output_bytes: int = 0
    calls: int = 1


class RunTrace(msgspec.Struct):
    start_us: int
    duration_us: int
    rows: int
    nodes: list[NodeTime]
    # What the engine was given, after merging and padding, by input name.
    input_shapes: dict[str, Shape] = {}


def shapes_of(feeds: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: array.shape for name, array in feeds.items()}

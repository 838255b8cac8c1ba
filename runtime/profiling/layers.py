"""Places the boxes of an acyclic graph in rows, so that every edge points down."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_MAX_ROW_BOXES = 5
_BOX_GAP = 14
_PASSAGE_WIDTH = 2
_SWEEPS = 6

# (box, row): the place of a box in its own row, or of the gap through which its edges pass a later row.
_Slot = tuple[int, int]


class BoxPositions(NamedTuple):
    rows: list[int]
    # The centre of every slot.
    x: dict[_Slot, float]
    # Each link joins a slot to a slot in the next row.
    links: list[tuple[_Slot, _Slot]]
    width: float


def place(widths: Sequence[float], edges: Sequence[tuple[int, int]]) -> BoxPositions:
    """Places boxes, numbered in topological order. A box's long edges run together until they part."""
    rows = _rows(len(widths), edges)
    links = sorted(
        {
            ((source, row), (target if row + 1 == rows[target] else source, row + 1))
            for source, target in edges
            for row in range(rows[source], rows[target])
        }
    )
    width = {slot: float(_PASSAGE_WIDTH) for link in links for slot in link}
    width.update({(box, row): widths[box] for box, row in enumerate(rows)})
    above: dict[_Slot, list[_Slot]] = {slot: [] for slot in width}
    below: dict[_Slot, list[_Slot]] = {slot: [] for slot in width}
    for upper, lower in links:
        above[lower].append(upper)
        below[upper].append(lower)
    layers: list[list[_Slot]] = [[] for _ in range(max(rows, default=0) + 1)]
    for slot in sorted(width):
        layers[slot[1]].append(slot)

    # Every row stays within the width of the fullest row, or a long graph would drift sideways.
    room = max(sum(width[slot] + _BOX_GAP for slot in layer) for layer in layers)
    x = dict.fromkeys(width, 0.0)
    for sweep in range(_SWEEPS + 1):
        neighbours, ordered = (below, layers[::-1]) if sweep % 2 else (above, layers)
        for layer in ordered:
            wanted = {slot: _wanted(slot, neighbours[slot], x) for slot in layer}
            layer.sort(key=wanted.__getitem__)
            centres = _spread([wanted[slot] for slot in layer], [width[slot] for slot in layer], room)
            x.update(zip(layer, centres, strict=True))
    left = min((x[slot] - width[slot] / 2 for slot in x), default=0.0)
    right = max((x[slot] + width[slot] / 2 for slot in x), default=0.0)
    return BoxPositions(rows, {slot: centre - left for slot, centre in x.items()}, links, right - left)


def _rows(count: int, edges: Sequence[tuple[int, int]]) -> list[int]:
    sources: list[list[int]] = [[] for _ in range(count)]
    targets: list[list[int]] = [[] for _ in range(count)]
    for source, target in edges:
        sources[target].append(source)
        targets[source].append(target)
    rows: list[int] = []
    filled: Counter[int] = Counter()
    for box in range(count):
        first = max((rows[source] + 1 for source in sources[box]), default=0)
        rows.append(next(row for row in itertools.count(first) if filled[row] < _MAX_ROW_BOXES))
        filled[rows[box]] += 1
    for box in reversed(range(count)):
        # A box moves down to its first reader where that shortens its edges.
        if len(targets[box]) > len(sources[box]):
            lowest = min(rows[target] for target in targets[box]) - 1
            if filled[lowest] < _MAX_ROW_BOXES:
                filled.update({rows[box]: -1})
                filled.update({lowest: 1})
                rows[box] = lowest
    return rows


def _wanted(slot: _Slot, neighbours: list[_Slot], x: dict[_Slot, float]) -> float:
    return statistics.fmean(x[other] for other in neighbours) if neighbours else x[slot]


def _spread(wanted: list[float], widths: list[float], room: float) -> list[float]:
    """The centres nearest to `wanted` that keep the order and do not overlap. Colliding slots move as one."""
    if not widths:
        return []
    gaps = ((left + right) / 2 + _BOX_GAP for left, right in itertools.pairwise(widths))
    offsets = [0.0, *itertools.accumulate(gaps)]
    pools: list[tuple[float, float, int]] = []
    for centre, offset, width in zip(wanted, offsets, widths, strict=True):
        # Boxes weigh more than gaps, so that a chain of boxes stays straight and passing edges bend.
        mean, weight, size = centre - offset, 1.0 if width <= _PASSAGE_WIDTH else 1000.0, 1
        while pools and pools[-1][0] > mean:
            other_mean, other_weight, other_size = pools.pop()
            mean = (mean * weight + other_mean * other_weight) / (weight + other_weight)
            weight, size = weight + other_weight, size + other_size
        pools.append((mean, weight, size))
    lowest, highest = (widths[0] - room) / 2, (room - widths[-1]) / 2 - offsets[-1]
    starts = (min(max(mean, lowest), highest) for mean, _, size in pools for _ in range(size))
    return [start + offset for start, offset in zip(starts, offsets, strict=True)]

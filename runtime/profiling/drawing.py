"""A plan coloured by measured time, as JSON, DOT or SVG. Imports neither onnx nor onnxruntime."""

from html import escape

from opserve.runtime.profiling.boxes import Box, boxes_and_edges, heat_color, timed_tasks
from opserve.runtime.profiling.layers import BoxPositions, place
from opserve.runtime.profiling.report import Report, duration_text

_BOX_WIDTH, _END_WIDTH, _BOX_HEIGHT, _ROW_HEIGHT = 250, 170, 38, 62
_MARGIN, _HEADER_HEIGHT, _MIN_WIDTH = 20, 64, 460
_INK, _FAINT_INK, _LINE = "#1b2430", "#323b47", "#8c96a5"


def graph_json(plan: Report, summary: Report) -> Report:
    """Every task, unfolded, with its `seconds` per run, `share` and `color`. Edges join task ids."""
    return {
        "source": summary["source"],
        "runs": summary["runs"],
        "inputs": plan["inputs"],
        "outputs": plan["outputs"],
        "nodes": timed_tasks(plan, summary),
        "edges": [{"from": earlier, "to": task["id"]} for task in plan["tasks"] for earlier in task["after"]],
    }


def graph_dot(plan: Report, summary: Report) -> str:
    boxes, edges = boxes_and_edges(plan, summary)
    lines = [
        "digraph model {",
        f'  graph [label={_quoted(_caption(plan, summary))}, labelloc=t, fontname="Helvetica", ranksep=0.3];',
        f'  node [shape=box, fontname="Helvetica", fontsize=11, color="{_LINE}"];',
        f'  edge [color="{_LINE}", arrowsize=0.6];',
    ]
    for index, box in enumerate(boxes):
        label = "\n".join(filter(None, (_fitted(box.title, 48), _detail(box, 48), box.time)))
        style = "filled,rounded,dashed" if box.kind == "folded" else "filled,rounded"
        lines.append(
            f"  n{index} [label={_quoted(label)}, tooltip={_quoted(box.tooltip)}, "
            f'style="{style}", fillcolor="{box.color}"];'
        )
    lines += [f"  n{source} -> n{target};" for source, target in edges]
    return "\n".join([*lines, "}", ""])


def graph_svg(plan: Report, summary: Report) -> str:
    """Draws the plan. The SVG has no script, style sheet or link, so a page can embed it safely."""
    boxes, edges = boxes_and_edges(plan, summary)
    placed = place([_width(box) for box in boxes], edges)
    width = round(max(placed.width + 2 * _MARGIN, _MIN_WIDTH))
    height = _HEADER_HEIGHT + max(placed.rows, default=0) * _ROW_HEIGHT + _BOX_HEIGHT + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" font-size="12" '
            f'fill="{_INK}">',
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            *_header(plan, summary),
            f'<g transform="translate({(width - placed.width) / 2:.0f} {_HEADER_HEIGHT})">',
            *_edges(placed),
            *(
                _box(box, placed.x[index, row], row * _ROW_HEIGHT)
                for index, (box, row) in enumerate(zip(boxes, placed.rows, strict=True))
            ),
            "</g></svg>\n",
        ]
    )


def _caption(plan: Report, summary: Report) -> str:
    runs = summary["runs"]
    if not runs:
        return f"{len(plan['tasks'])} nodes, not yet profiled"
    mean = duration_text(summary["run_seconds"] / runs)
    return f"{len(plan['tasks'])} nodes, {mean} a run (mean of {runs} {summary['source']})"


def _header(plan: Report, summary: Report) -> list[str]:
    parts = [f'<text x="{_MARGIN}" y="24" font-weight="bold">{_caption(plan, summary)}</text>']
    if summary["runs"]:
        parts += [
            f'<rect x="{_MARGIN + 12 * step}" y="34" width="12" height="10" fill="{heat_color(step, 9)}"/>'
            for step in range(10)
        ]
        parts.append(
            f'<text x="{_MARGIN + 128}" y="43" font-size="10.5" fill="{_FAINT_INK}">'
            "time, up to that of the slowest node; dashed boxes hold several</text>"
        )
    return parts


def _edges(placed: BoxPositions) -> list[str]:
    lines, arrows = [], set()
    for upper, lower in placed.links:
        start, end = placed.x[upper], placed.x[lower]
        top, bottom = upper[1] * _ROW_HEIGHT + _BOX_HEIGHT, lower[1] * _ROW_HEIGHT
        arrives = placed.rows[lower[0]] == lower[1]
        if arrives:
            # Edges meet a box on the side they come from.
            end += max(-60.0, min(60.0, (start - end) / 3))
            arrows.add(f"M{end:.0f} {bottom}l-3.5 -6h7z")
        if placed.rows[upper[0]] == upper[1]:
            start += max(-60.0, min(60.0, (placed.x[lower] - start) / 3))
        middle = (top + bottom) // 2 - 2
        curve = f"M{start:.0f} {top}C{start:.0f} {middle} {end:.0f} {middle} {end:.0f} {bottom - 4}"
        lines.append(curve if arrives else f"{curve}v{_BOX_HEIGHT + 4}")
    return [
        f'<path d="{"".join(lines)}" fill="none" stroke="{_LINE}" stroke-width="1.2"/>',
        f'<path d="{"".join(sorted(arrows))}" fill="{_LINE}"/>',
    ]


def _width(box: Box) -> int:
    return _END_WIDTH if box.kind in ("input", "output") else _BOX_WIDTH


def _box(box: Box, centre: float, top: int) -> str:
    width = _width(box)
    is_end = width == _END_WIDTH
    outline = ' stroke-dasharray="4 3"' if box.kind == "folded" else ""
    title = _fitted(box.title, int((width - 20 - 5.4 * len(box.time)) / 7))
    detail = _detail(box, width // 6)
    anchor = f'x="{width // 2}" text-anchor="middle"' if is_end else 'x="9"'
    return (
        f'<g transform="translate({centre - width / 2:.0f} {top})"><title>{_markup(box.tooltip)}</title>'
        f'<rect width="{width}" height="{_BOX_HEIGHT}" rx="{19 if is_end else 6}" fill="{box.color}" '
        f'stroke="{_LINE}"{outline}/>'
        f'<text {anchor} y="16" font-weight="bold">{_markup(title)}</text>'
        f'<text x="{width - 9}" y="16" text-anchor="end" font-size="11">{box.time}</text>'
        f'<text {anchor} y="30" font-size="10.5" fill="{_FAINT_INK}">{_markup(detail)}</text>'
        "</g>"
    )


def _detail(box: Box, length: int) -> str:
    """Shortens a box's second line. A node's name keeps its end, which is where names differ."""
    return _fitted(box.detail[::-1], length)[::-1] if box.kind == "task" else _fitted(box.detail, length)


def _fitted(text: str, length: int) -> str:
    text = text.replace("\n", " ")
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _printable(text: str) -> str:
    """Replaces control characters, which XML forbids, and cuts long text, which Graphviz refuses."""
    return "".join(each if each.isprintable() or each == "\n" else "\ufffd" for each in text[:1500])


def _markup(text: str) -> str:
    return escape(_printable(text))


def _quoted(text: str) -> str:
    """Quotes `text` for DOT, escaping the entities and backslash codes that Graphviz would interpret."""
    return '"' + _markup(text).replace("&#x27;", "'").replace("\\", "\\\\").replace("\n", "\\n") + '"'

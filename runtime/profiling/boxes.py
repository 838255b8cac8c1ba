"""Chooses the boxes of a plan's picture: one for each slow node, and one for each stretch of cheap nodes."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from opserve.runtime.profiling.report import Report, duration_text

# A plan with at most this many tasks gets a box for each.
MAX_UNFOLDED = 64
_HOT_TASKS = 40
_HOT_OVER_MEAN = 1.5
_MAX_ENDS = 8
_HEAT = ((244, 246, 249), (255, 236, 179), (255, 190, 105), (250, 130, 100))
_END_COLOR = "#dbe9fb"


class Box(NamedTuple):
    """One box. `kind` is input, output, task or folded. The texts come from the model, so escape them."""

    kind: str
    title: str
    detail: str
    tooltip: str
    time: str = ""
    color: str = _END_COLOR


def heat_color(share: float, hottest: float) -> str:
    position = min(share / hottest, 1) * (len(_HEAT) - 1) if hottest else 0
    index = min(int(position), len(_HEAT) - 2)
    channels = zip(_HEAT[index], _HEAT[index + 1], strict=True)
    return "#" + "".join(f"{round(cold + (hot - cold) * (position - index)):02x}" for cold, hot in channels)


def timed_tasks(plan: Report, summary: Report) -> list[Report]:
    """The plan's tasks with `seconds` per run, `share` and `color`."""
    measured = {(node["name"], node["op_type"]): node for node in summary["nodes"]}
    # Unnamed nodes in different subgraphs can get the same name. They share the time measured under it.
    namesakes = Counter((task["name"], task["op_type"]) for task in plan["tasks"])
    tasks = []
    for task in plan["tasks"]:
        key = task["name"], task["op_type"]
        node = measured.get(key, {"seconds": 0.0, "share": 0.0})
        seconds = node["seconds"] / namesakes[key] / max(summary["runs"], 1)
        tasks.append({**task, "seconds": seconds, "share": node["share"] / namesakes[key]})
    hottest = max((task["share"] for task in tasks), default=0.0)
    return [{**task, "color": heat_color(task["share"], hottest)} for task in tasks]


def boxes_and_edges(plan: Report, summary: Report) -> tuple[list[Box], list[tuple[int, int]]]:
    """Boxes in topological order, and edges between their indices."""
    tasks = timed_tasks(plan, summary)
    hottest = max((task["share"] for task in tasks), default=0.0)
    boxes: list[Box] = []
    edges: set[tuple[int, int]] = set()
    box_of_input: dict[str, int] = {}
    box_of_task: dict[int, int] = {}

    def add(box: Box, members: list[Report], reads: list[str]) -> None:
        sources = {box_of_task[earlier] for member in members for earlier in member.get("after", ())}
        sources.update(box_of_input[name] for name in reads if name in box_of_input)
        edges.update((source, len(boxes)) for source in sources - {len(boxes)})
        boxes.append(box)

    for ends in _ends(plan["inputs"]):
        box_of_input.update({end["name"]: len(boxes) for end in ends})
        add(_end_box("input", ends), [], [])
    for group in _groups(tasks):
        box_of_task.update({task["id"]: len(boxes) for task in group})
        reads = [name for task in group for name in task["inputs"]]
        # A graph that a provider compiled names no tensors, so all inputs are drawn into its first task.
        hidden = group[0]["id"] == 0 and not group[0]["outputs"]
        add(_task_box(group, hottest), group, list(box_of_input) if hidden else reads)
    for ends in _ends(plan["outputs"]):
        add(_end_box("output", ends), ends, [end["name"] for end in ends])
    return boxes, sorted(edges)


def _ends(ends: list[Report]) -> list[list[Report]]:
    alone = ends if len(ends) <= _MAX_ENDS else ends[: _MAX_ENDS - 1]
    return [[end] for end in alone] + ([ends[len(alone) :]] if len(alone) < len(ends) else [])


def _groups(tasks: list[Report]) -> Iterator[list[Report]]:
    """Groups the tasks into boxes. Only consecutive tasks share a box, which keeps the picture acyclic."""
    if len(tasks) <= MAX_UNFOLDED:
        yield from ([task] for task in tasks)
        return
    slowest = sorted(tasks, key=lambda task: -task["share"])[:_HOT_TASKS]
    alone = {task["id"] for task in slowest if task["share"] > _HOT_OVER_MEAN / len(tasks)}
    # Limiting a group's length gives several boxes even when no task stands out.
    longest = math.ceil(len(tasks) / max(_HOT_TASKS - len(alone), 8))
    run: list[Report] = []
    for task in tasks:
        if run and (task["id"] in alone or len(run) >= longest):
            yield run
            run = []
        if task["id"] in alone:
            yield [task]
        else:
            run.append(task)
    if run:
        yield run


def _end_box(kind: str, ends: list[Report]) -> Box:
    if len(ends) > 1:
        return Box(kind, f"{len(ends)} more {kind}s", "", ", ".join(end["name"] for end in ends[:40]))
    (end,) = ends
    detail = f"{end['datatype']} {_shape_text(end['shape'])}"
    return Box(kind, end["name"], detail, f"{kind} {end['name']}\n{detail}")


def _task_box(group: list[Report], hottest: float) -> Box:
    seconds, share = (sum(task[key] for task in group) for key in ("seconds", "share"))
    time = f"{duration_text(seconds)} · {share:.1%}" if seconds else ""
    color = heat_color(share, hottest)
    if len(group) > 1:
        ranked = sorted(group, key=lambda task: -task["share"])
        counts = Counter(task["op_type"] for task in ranked)
        detail = ", ".join(
            f"{count} {op_type}" if count > 1 else op_type for op_type, count in counts.items()
        )
        lines = [detail, *(f"{task['name']}  {duration_text(task['seconds'])}" for task in ranked[:12])]
        return Box("folded", f"{len(group)} nodes", detail, "\n".join(lines), time, color)
    (task,) = group
    lines = [task["name"], f"{task['op_type']} on {task['provider']}"]
    lines += [f"output {_shape_text(shape)}" for shape in task["output_shapes"][:4]]
    if task["original_nodes"] not in ([], [task["name"]]):
        lines.append(f"stands for {', '.join(task['original_nodes'][:16])}")
    return Box("task", task["op_type"], task["name"], "\n".join(lines), time, color)


def _shape_text(shape: list[int] | None) -> str:
    return "of any shape" if shape is None else f"[{', '.join('?' if n < 0 else str(n) for n in shape)}]"

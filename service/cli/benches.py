"""`opserve bench`: throughput and latency for each batch size and concurrency."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.profiling.report import duration_text
from opserve.service.cli import inputs, load, terminal
from opserve.service.cli.inputs import Request
from opserve.service.cli.targets import Target
from opserve.service.http import encoding

_WARM_UP_SECONDS = 0.3
_SATURATED = 0.9
_COLUMNS = [">Batch", ">Concurrency", ">Requests/s", ">Rows/s", ">p50", ">p90", ">p99", ">Rows/run"]


def show(
    target: Target,
    request: Path | None,
    batch_sizes: Sequence[int],
    concurrencies: Sequence[int],
    seconds: float,
    as_json: bool,
) -> None:
    client, specs, path = target.client, target.metadata["inputs"], f"{target.path}/infer"
    example = (
        inputs.read_requests(request, specs)
        if request
        else inputs.parse_requests(client.call("GET", f"{target.path}/example"))
    )[0]
    try:
        bodies, notes = _bodies(target, example, batch_sizes, as_json)
    except InvalidError as error:
        if request:
            raise
        raise InvalidError(f"the example does not run, so give inputs with --request: {error}") from None
    rows, outcomes = [], []
    with terminal.steps() as progress:
        task = progress.add_task("Warming up", total=len(bodies) * len(concurrencies))
        for size, (body, headers) in bodies.items():
            generate = functools.partial(load.generate, client.url, path, client.headers | headers, body)
            generate(2, min(seconds, _WARM_UP_SECONDS))
            for concurrency in concurrencies:
                progress.update(task, description=f"Batch {size or 'as given'}, concurrency {concurrency}")
                before = _counts(target)
                outcomes.append(generate(concurrency, seconds))
                rows.append(_row(size, concurrency, outcomes[-1], _counts(target) - before))
                progress.advance(task)
    batching = client.json("GET", f"{target.path}/batching")
    terminal.say(
        f"{target.title}: {'JSON' if as_json else 'binary'} tensors, {seconds:g} s for each row", "bold"
    )
    terminal.say(f"Requests are {'' if batching['merging'] else 'not '}merged: {batching['reason']}", "dim")
    terminal.table(_COLUMNS, rows)
    if any(each.client_load > _SATURATED for each in outcomes):
        notes.append("This client used a whole core at times, so the server may be faster than shown.")
    for note in notes:
        terminal.say(note, "yellow")
    if failed := [each for each in outcomes if each.failures]:
        count = sum(each.failures for each in failed)
        raise OpserveError(
            f"{count} requests failed and are not counted; the first: {failed[0].first_failure}"
        )


def _bodies(
    target: Target, example: Request, sizes: Sequence[int], as_json: bool
) -> tuple[dict[int | None, tuple[bytes, dict[str, str]]], list[str]]:
    """Builds a request for each batch size that the model accepts, and a note for each that it refuses.

    If no size works, the example is used as it is, under the key None.
    """

    def tried(request: Request) -> tuple[bytes, dict[str, str]]:
        body, headers = (encoding.encode_request(request), {}) if as_json else inputs.binary_body(request)
        target.client.call("POST", f"{target.path}/infer", content=body, headers=headers)
        return body, headers

    as_given = tried(example)
    shapes = {spec["name"]: spec["shape"] for spec in target.metadata["inputs"]}
    if not any(shapes.get(each.name, [])[:1] == [-1] for each in example):
        return {None: as_given}, ["No input has a variable first axis, so the example was sent as it is."]
    bodies: dict[int | None, tuple[bytes, dict[str, str]]] = {}
    notes = []
    for size in sizes:
        try:
            bodies[size] = tried([_with_rows(each, shapes.get(each.name, []), size) for each in example])
        except InvalidError as error:
            notes.append(f"Batch size {size} was left out: {error}")
    return bodies or {None: as_given}, notes


def _with_rows(tensor: Tensor, declared: list[int], rows: int) -> Tensor:
    """Resizes the first variable axis to `rows`. That is not always axis 0: a recurrent state uses axis 1."""
    if -1 not in declared or len(tensor.shape) <= (axis := declared.index(-1)) or not tensor.shape[axis]:
        return tensor
    return Tensor.of(tensor.name, tensor.array().take(range(rows), axis, mode="wrap"))


def _counts(target: Target) -> Any:
    """The numbers of rows and of runs that the server has counted for the model."""
    stats = target.client.json("GET", f"{target.path}/stats")["model_stats"][0]
    return np.array([stats["inference_count"], stats["execution_count"]])


def _row(size: int | None, concurrency: int, outcome: load.LoadResult, counts: Any) -> list[str]:
    rate, (rows, runs) = len(outcome.latencies) / outcome.seconds, counts
    latencies = map(duration_text, np.percentile(outcome.latencies, [50, 90, 99])) if rate else "---"
    return [
        str(size or "-"),
        str(concurrency),
        _rate(rate),
        _rate(rate * size) if size else "-",
        *latencies,
        f"{rows / runs:.1f}" if runs else "-",
    ]


def _rate(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 100 else 1}f}"

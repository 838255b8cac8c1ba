"""`opserve tune`: runs a search and shows its candidates. Also the advice that ends `opserve profile`."""

import re
import shlex
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from opserve.service.cli import inputs, terminal
from opserve.service.cli.targets import Target

_POLL_SECONDS = 0.25
_SUGGESTED_TOLERANCE = 0.02
# The ops that narrower numbers speed up, typically by this factor.
_PRODUCTS, _NARROWER_SPEEDUP = re.compile("MatMul|Gemm|Conv|Attention|FullyConnected"), 2.0


def tune(target: Target, samples: Sequence[Path], tolerance: float | None) -> None:
    path = f"{target.path}/tuning"
    body = b'{"requests":%b}' % inputs.as_json_requests(samples, target.metadata["inputs"])
    if tolerance is not None:
        target.client.json("PATCH", path, json={"tolerance": tolerance})
    report = _search(target, path, body)
    terminal.table(
        ["", "Candidate", "Device", ">Speed-up", ">Error", ">Cosine", ">Top-1", "Verdict"],
        (
            [
                "*" if each["serving"] else "",
                each["name"],
                each["device"],
                _figure(each["speedup"], "{:.2f}x"),
                _figure(each["error"], "{:.2g}"),
                _figure(each["cosine"], "{:.5f}"),
                _figure(each["top1_agreement"], "{:.1%}"),
                each["reason"],
            ]
            for each in report["candidates"]
        ),
    )
    terminal.say(f"{target.title}, at tolerance {report['tolerance']:g}: {report['reason']}", "bold")
    if not report["tolerance"]:
        terminal.say(f"Narrower builds were not tried. To try them: {_command(target)}")
    elif target.file and any(each["serving"] and not each["exact"] for each in report["candidates"]):
        file = shlex.quote(str(target.file))
        terminal.say(f"To serve it so: opserve serve {file} --tolerance {report['tolerance']:g}")


def advise(target: Target, profile: Any) -> None:
    """Says what tuning has gained for the profiled model, or what it could gain."""
    report = target.client.json("GET", f"{target.path}/tuning")
    if not report["candidates"]:
        return
    if report["state"] in ("tuned", "reverted"):
        terminal.say(f"Tuning, at tolerance {report['tolerance']:g}: {report['reason']}.")
    if any(each["serving"] and not each["exact"] for each in report["candidates"]):
        return
    share = min(1.0, sum(op["share"] for op in profile["ops"] if _PRODUCTS.search(op["op_type"])))
    gain = 1 / (1 - share + share / _NARROWER_SPEEDUP)
    terminal.say(
        f"Matrix products and convolutions take {share:.0%} of the time. "
        f"Narrower numbers could make a run about {gain:.1f} times as fast."
    )
    terminal.say(f"To measure the gain and the error on your own requests: {_command(target)}", "bold")


def _search(target: Target, path: str, body: bytes) -> Any:
    reply: Future[Any] = Future()

    def ask() -> None:
        try:
            reply.set_result(target.client.json("POST", path, content=body))
        except Exception as error:
            reply.set_exception(error)

    # Unlike an executor's thread, a daemon does not hold up the exit after Ctrl-C.
    threading.Thread(target=ask, daemon=True).start()
    with terminal.steps() as shown:
        bar = shown.add_task(terminal.printable(f"Trying candidates for {target.title}"), total=None)
        while not reply.done():
            time.sleep(_POLL_SECONDS)
            if (progress := target.client.json("GET", path)["progress"]) and progress["total"]:
                shown.update(bar, completed=progress["done"], total=progress["total"])
    return reply.result()


def _command(target: Target) -> str:
    model = shlex.quote(str(target.file or f"{target.metadata['name']}:{target.version}"))
    return f"opserve tune {model}{' SAMPLES' if target.file else ''} --tolerance {_SUGGESTED_TOLERANCE}"


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)

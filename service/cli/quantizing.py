"""`opserve quantize`: sends the samples, shows the verdict, and fetches the result."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.lifecycle.local_files import extract_model
from opserve.runtime.profiling.report import duration_text
from opserve.service.cli import inputs, terminal, uploads
from opserve.service.cli.client import model_path
from opserve.service.cli.targets import Target, check_destination


def quantize(
    target: Target, samples: Sequence[Path], tolerance: float, name: str | None, output: Path | None
) -> None:
    if target.file:
        output = output or Path(f"{uploads.name_of(target.file)}.int8.onnx")
        check_destination(output)
        if output.exists() and output.samefile(target.file):
            raise InvalidError("--output is the model itself; choose another file")
    requests = inputs.as_json_requests(samples, target.metadata["inputs"])
    body = b'{"tolerance":%r,"requests":%b}' % (tolerance, requests)
    with terminal.waiting(f"Calibrating and measuring {target.title}"):
        query = {"name": name} if name else {}
        report = target.client.json("POST", f"{target.path}/quantize", params=query, content=body)
    _show(report)
    if not report["accepted"]:
        raise OpserveError(f"the INT8 model was not kept: {report['reason']}")
    if not target.file:
        terminal.say(f"Serving '{report['name']}' version {report['version']}", "bold")
    if output:
        with terminal.waiting(f"Writing {output}"):
            _fetch(target, model_path(report["name"], report["version"]), output)
        terminal.say(f"Wrote {output}", "bold")


def _show(report: Any) -> None:
    before, after = (duration_text(report[f"{side}_seconds"]) for side in ("baseline", "quantized"))
    errors = report["output_errors"].items()
    terminal.table(
        ["Measure", ">Result", ""],
        [
            ["Speed-up", f"{report['speedup']:.2f}x", f"{before} a run before, {after} after"],
            *(
                [f"Error of {name}", f"{error:.3g}", f"tolerance {report['tolerance']:g}"]
                for name, error in errors
            ),
            ["INT8 nodes", str(report["quantized_nodes"]), f"{report['float_nodes']} left in float"],
            [
                "Calibration samples",
                str(report["calibration_samples"]),
                f"{report['held_out_samples']} held out",
            ],
        ],
    )


def _fetch(target: Target, path: str, output: Path) -> None:
    """Saves a version: as the whole export if `output` is a .zip, else as a model with its OUTPUT.data."""
    with tempfile.TemporaryDirectory(prefix=".opserve-", dir=output.parent) as folder:
        archive = Path(folder, "export.zip")
        target.client.download(f"{path}/export", archive)
        if output.suffix.lower() == ".zip":
            archive.replace(output)
        else:
            extract_model(archive, Path(folder, "files"), output)

"""The arguments of every command but `serve`. The work is in modules that are imported on use."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.variants import DEFAULT_TOLERANCE
from opserve.service.cli.serve import option, tolerance_option

if TYPE_CHECKING:
    from opserve.service.cli.client import Address

_SERVER = {"rich_help_panel": "Server"}

Url = Annotated[str | None, option("--url", "The server.", show_default="http://HOST:PORT", **_SERVER)]
Host = Annotated[str, option("--host", "The server's host.", **_SERVER)]
Port = Annotated[int, option("--port", "The server's port.", min=1, max=65535, **_SERVER)]
ApiKey = Annotated[str | None, option("--api-key", "The key for inference and for reading.", **_SERVER)]
AdminKey = Annotated[str | None, option("--admin-key", "The key for changes; opens everything.", **_SERVER)]
Devices = Annotated[str, option("--devices", "For the private server that a FILE gets.", **_SERVER)]
Model = Annotated[
    str,
    typer.Argument(help="A model file or folder, or a served NAME or NAME:VERSION.", metavar="FILE|NAME"),
]
Example = Annotated[
    Path | None,
    option("--request", "Inputs, as a JSON request or an .npz file.", show_default="the model's example"),
]

_HOST, _PORT = "127.0.0.1", 8000


def push(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="An .onnx or .ort file, a zip or tar, or a folder.")],
    name: Annotated[str | None, option("--name", "The model's name.", show_default="the file's")] = None,
    promote: Annotated[
        bool, option("--promote/--no-promote", "Whether the version takes the requests that name none.")
    ] = True,
    url: Url = None,
    host: Host = _HOST,
    port: Port = _PORT,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Uploads a model, with its external data, as the next version of a name."""
    from opserve.service.cli import uploads

    uploads.push(_address(context), file, name, promote)


def traffic(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="A served model.")],
    weights: Annotated[
        str | None, typer.Option(help="One version, such as 2; shares, such as 1=9,2=1; or newest.")
    ] = None,
    shadow: Annotated[
        str | None, typer.Option(help="A version and its share of the requests, such as 3=0.1; or off.")
    ] = None,
    url: Url = None,
    host: Host = _HOST,
    port: Port = _PORT,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Shows or changes which versions get a model's requests: share, shadow, promote or roll back."""
    from opserve.service.cli.traffic import show

    show(_address(context), name, weights, shadow)


def profile(
    context: typer.Context,
    model: Model,
    request: Example = None,
    runs: Annotated[int, option("--runs", "How many runs to measure.", min=1, max=1000)] = 20,
    live: Annotated[bool, option("--live", "Show the samples of live traffic; measure nothing.")] = False,
    compare: Annotated[
        str | None, option("--compare", "A baseline: another version of NAME, or another FILE.")
    ] = None,
    trace: Annotated[Path | None, option("--trace", "Also write a Chrome trace, for Perfetto.")] = None,
    nodes: Annotated[int, option("--nodes", "How many of the slowest nodes to list.", min=0)] = 10,
    url: Url = None,
    host: Host = _HOST,
    port: Port = _PORT,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    devices: Devices = "auto",
) -> None:
    """Shows where a model's time goes, by op type and by node."""
    from opserve.service.cli import profiles, targets

    targets.check_destination(trace)
    with targets.opened(model, _address(context), devices, compare) as target:
        profiles.show(target, request, None if live else runs, trace, nodes)


def bench(
    context: typer.Context,
    model: Model,
    request: Example = None,
    concurrency: Annotated[str, option("--concurrency", "Numbers of requests in flight.")] = "1,8,32",
    batch_size: Annotated[str, option("--batch-size", "Numbers of rows in a request.")] = "1,8",
    seconds: Annotated[float, option("--seconds", "For each combination.", min=0.01, max=86_400)] = 2,
    as_json: Annotated[bool, option("--json-tensors", "Send and receive JSON, not binary tensors.")] = False,
    url: Url = None,
    host: Host = _HOST,
    port: Port = _PORT,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    devices: Devices = "auto",
) -> None:
    """Measures throughput and latency by concurrency and batch size."""
    from opserve.service.cli import benches, targets

    grid = _counts("--batch-size", batch_size), _counts("--concurrency", concurrency)
    with targets.opened(model, _address(context), devices) as target:
        benches.show(target, request, *grid, seconds, as_json)


def quantize(
    context: typer.Context,
    model: Model,
    samples: Annotated[list[Path], typer.Argument(help="Real inputs: .npz or .npy files, or JSON requests.")],
    tolerance: Annotated[
        float, option("--tolerance", "The largest relative error to accept.", min=0, max=1e6)
    ] = DEFAULT_TOLERANCE,
    name: Annotated[str | None, option("--name", "Publish under this name, not the model's own.")] = None,
    output: Annotated[
        Path | None,
        option(
            "--output", "Write the result to this .onnx or .zip.", show_default="FILE's name + .int8.onnx"
        ),
    ] = None,
    url: Url = None,
    host: Host = _HOST,
    port: Port = _PORT,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    devices: Devices = "auto",
) -> None:
    """Makes an INT8 version, and keeps it if it is within the tolerance and faster."""
    from opserve.service.cli import quantizing, targets

    targets.check_destination(output)
    with targets.opened(model, _address(context), devices) as target:
        quantizing.quantize(target, samples, tolerance, name, output)


def tune(
    context: typer.Context,
    model: Model,
    samples: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Real inputs: .npz or .npy files, or JSON requests.", show_default="live traffic"
        ),
    ] = None,
    tolerance: Annotated[
        float | None, tolerance_option("Set the error that a faster build may have.", show_default="as it is")
    ] = None,
    url: Url = None,
    host: Host = _HOST,
    port: Port = _PORT,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    devices: Devices = "auto",
) -> None:
    """Finds the fastest way to run a model within a tolerance, and serves it that way."""
    from opserve.service.cli import targets, tuning

    with targets.opened(model, _address(context), devices) as target:
        tuning.tune(target, samples or [], tolerance)


def install_gpu(
    dry_run: Annotated[bool, option("--dry-run", "Print the steps, and change nothing.")] = False,
) -> None:
    """Replaces onnxruntime with its CUDA build in this Python environment."""
    from opserve.service.cli import gpu

    gpu.install(dry_run)


def _address(context: typer.Context) -> "Address":
    from opserve.service.cli.client import Address

    def is_typed(name: str) -> bool:
        source = context.get_parameter_source(name)
        return source is not None and source.name == "COMMANDLINE"

    given = context.params
    url, host = given["url"], {"0.0.0.0": _HOST, "::": "::1"}.get(given["host"], given["host"])
    # An option on the command line overrides the environment.
    if not url or (not is_typed("url") and (is_typed("host") or is_typed("port"))):
        url = f"http://{f'[{host}]' if ':' in host else host}:{given['port']}"
    key = (given["admin_key"] or given["api_key"] or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidError("a key must be printable ASCII")
    return Address(url if "://" in url else f"http://{url}", key, any(map(is_typed, ("url", "host", "port"))))


def _counts(name: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 6 and int(part) for part in parts):
        raise InvalidError(f"{name} is '{text}'; expected numbers from 1 to 99999, such as 1,8,32")
    return list(dict.fromkeys(map(int, parts)))

"""`opserve serve` and its options."""

import enum
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.host import collect_seldom
from opserve.runtime.core.tasks import Pooling
from opserve.runtime.core.tolerance import checked_tolerance
from opserve.runtime.files.hub import fetched


class LogFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


def option(name: str, text: str, **more: Any) -> Any:
    """An option that OPSERVE_<NAME> in the environment also sets."""
    variable = "OPSERVE_" + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(name, help=text, envvar=variable, **more)


def _size(text: str | int) -> int:
    from pydantic import ByteSize, TypeAdapter

    size = int(TypeAdapter(ByteSize).validate_python(text))
    if size < 1:
        raise ValueError(text)
    return size


def _size_option(name: str, text: str) -> Any:
    return option(name, text, parser=_size, metavar="SIZE")


def tolerance_option(text: str, **more: Any) -> Any:
    return option("--tolerance", text, callback=lambda value: value and checked_tolerance(value), **more)


def serve(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Model files or folders, Triton repositories, or hf://ORG/NAME.", metavar="[PATH]..."
        ),
    ] = None,
    host: Annotated[str, option("--host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("--port", "The HTTP port.", min=0, max=65535)] = 8000,
    grpc_port: Annotated[
        int | None, option("--grpc-port", "Also serve gRPC, on this port.", min=0, max=65535)
    ] = None,
    store: Annotated[
        str | None,
        option(
            "--store",
            "Where uploads are kept: a folder or s3://BUCKET/PREFIX.",
            show_default="your data folder, one for each port",
        ),
    ] = None,
    devices: Annotated[
        str, option("--devices", "auto, gpu (all of them), or a list such as cpu:0,cpu:1 or cuda:0.")
    ] = "auto",
    http_workers: Annotated[
        int, option("--http-workers", "HTTP processes; each device still has one queue.", min=1, max=256)
    ] = 1,
    api_key: Annotated[str | None, option("--api-key", "The key for inference and for reading.")] = None,
    admin_key: Annotated[str | None, option("--admin-key", "The key for changes.")] = None,
    run_timeout: Annotated[
        float, option("--run-timeout", "The longest that one run may take, in seconds.", min=0.01, max=1e6)
    ] = 60,
    demo: Annotated[bool, option("--demo", "Also serve an example model, and print how to call it.")] = False,
    pooling: Annotated[
        Pooling | None, option("--pooling", "For embedding models whose folders do not state theirs.")
    ] = None,
    memory_budget: Annotated[
        int | None, _size_option("--memory-budget", "For the open models of each device, such as 4GB.")
    ] = None,
    reduced_precision: Annotated[
        bool, option("--reduced-precision", "Allow TF32 on CUDA and TensorRT, and FP16 on TensorRT and CANN.")
    ] = False,
    tolerance: Annotated[
        float, tolerance_option("The error that a faster build may have; 0 means equal to rounding.")
    ] = 0,
    no_tuning: Annotated[
        bool, option("--no-tuning", "Keep no samples, and search for faster builds only when asked.")
    ] = False,
    ops_libraries: Annotated[
        list[Path] | None,
        option(
            "--ops-library", "A shared library of custom operators. Repeatable.", exists=True, dir_okay=False
        ),
    ] = None,
    no_profiling: Annotated[
        bool, option("--no-profiling", "Take no per-op samples of live traffic.")
    ] = False,
    profile_interval: Annotated[
        float, option("--profile-interval", "Seconds between a busy model's samples.", min=0.1)
    ] = 60,
    max_queue_rows: Annotated[
        int, option("--max-queue-rows", "Rows that may wait for each device.", min=1)
    ] = 100_000,
    max_queue_bytes: Annotated[
        int | None, _size_option("--max-queue-bytes", "Bytes that may wait for each device (1GiB).")
    ] = None,
    max_request_bytes: Annotated[
        int | None, _size_option("--max-request-bytes", "The largest request, also inflated (1GiB).")
    ] = None,
    max_model_bytes: Annotated[
        int | None, _size_option("--max-model-bytes", "The largest upload, also unpacked (32GiB).")
    ] = None,
    max_connections: Annotated[int, option("--max-connections", "For each HTTP process.", min=1)] = 4096,
    client_timeout: Annotated[
        float, option("--client-timeout", "Seconds for which a client may stall.", min=1)
    ] = 30,
    drain_seconds: Annotated[
        int, option("--drain-seconds", "After SIGTERM, serve this long while reporting not ready.", min=0)
    ] = 0,
    allowed_hosts: Annotated[
        str, option("--allowed-hosts", "Further names by which this server is reached, or *.")
    ] = "",
    tls_cert: Annotated[
        Path | None, option("--tls-cert", "A PEM certificate chain; turns TLS on.", exists=True)
    ] = None,
    tls_key: Annotated[Path | None, option("--tls-key", "The certificate's PEM key.", exists=True)] = None,
    log_format: Annotated[LogFormat, option("--log-format", "The form of log lines.")] = LogFormat.TEXT,
    access_log: Annotated[
        bool, option("--access-log", "Log every inference request, not only failures.")
    ] = False,
) -> None:
    """Serves models over HTTP, and takes more by upload."""
    collect_seldom()
    import uvloop

    from opserve.runtime.runtime import RuntimeSettings
    from opserve.service import server
    from opserve.service.settings import Settings

    if bool(tls_cert) != bool(tls_key):
        raise InvalidError("--tls-cert and --tls-key go together")
    runtime = RuntimeSettings(
        store=store or str(platformdirs.user_data_path("opserve") / f"store-{port}"),
        paths=tuple(map(fetched, paths or ())),
        pooling=pooling,
        demo=demo,
        devices=tuple(devices.split(",")),
        reduced_precision=reduced_precision,
        ops_libraries=tuple(ops_libraries or ()),
        tolerance=tolerance,
        tunes_unasked=not no_tuning,
        run_timeout_seconds=run_timeout,
        profile_interval_seconds=0 if no_profiling else profile_interval,
        max_queue_rows=max_queue_rows,
        feeders=http_workers,
        **_given(
            memory_budget_bytes=memory_budget,
            max_queue_bytes=max_queue_bytes,
            max_model_bytes=max_model_bytes,
        ),
    )
    settings = Settings(
        runtime=runtime,
        host=host,
        port=port,
        grpc_port=grpc_port,
        api_key=_key("--api-key", api_key),
        admin_key=_key("--admin-key", admin_key),
        allowed_hosts=tuple(filter(None, allowed_hosts.split(","))),
        tls_cert=str(tls_cert) if tls_cert else None,
        tls_key=str(tls_key) if tls_key else None,
        max_connections=max_connections,
        client_timeout_seconds=client_timeout,
        drain_seconds=drain_seconds,
        log_format=log_format.value,
        access_log=access_log,
        **_given(max_request_bytes=max_request_bytes),
    )
    uvloop.run(server.serve(settings))


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _key(name: str, text: str | None) -> str | None:
    """Checks and strips a key. One read from a file often ends in a line break, which no header can carry."""
    if text is not None and not (text.strip() and text.strip().isascii() and text.strip().isprintable()):
        raise InvalidError(f"{name} must be printable ASCII, and not empty")
    return text and text.strip()

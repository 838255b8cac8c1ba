"""The `opserve` command. Each subcommand imports what it needs when it runs, to keep start-up short."""

import os
import re
import sys
from typing import Annotated

import typer

from opserve.runtime.core.errors import OpserveError
from opserve.service.cli import commands
from opserve.service.cli.serve import serve

app = typer.Typer(
    help="An inference server for ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    serve,
    commands.push,
    commands.traffic,
    commands.profile,
    commands.bench,
    commands.tune,
    commands.quantize,
    commands.install_gpu,
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print("opserve", metadata.version("opserve"))
        raise typer.Exit


@app.callback()
def _group(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None: ...


def _drop_service_links() -> None:
    """For a Service named opserve or opserve-grpc, Kubernetes sets our port variables to tcp://HOST:PORT."""
    for name, value in list(os.environ.items()):
        if name.startswith("OPSERVE_") and re.match("(tcp|udp|sctp)://", value) and name.endswith("_PORT"):
            del os.environ[name]


def main() -> None:
    _drop_service_links()
    try:
        app(prog_name="opserve")
    except (OpserveError, OSError) as error:
        from opserve.service.cli.terminal import printable

        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"'{error.filename}': {error.strerror}"
        sys.exit(f"opserve: {printable(' '.join(message.split()))}")

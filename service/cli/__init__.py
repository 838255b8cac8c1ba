"""The `opserve` command. Each subcommand imports what it needs when it runs, to keep start-up short."""

import sys

import typer

from runtime.errors import OpserveError
from service.cli.serve import serve

app = typer.Typer(
    help="An inference server for ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve)


@app.callback()
def _group() -> None: ...


def main() -> None:
    try:
        app(prog_name="opserve")
    except OpserveError as error:
        sys.exit(f"opserve: {error}")

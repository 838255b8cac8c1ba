"""Tables on standard output, progress on standard error. Text is never read as markup or escape codes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

_out = Console(markup=False, emoji=False, highlight=False)
_err = Console(markup=False, emoji=False, highlight=False, stderr=True)
if not _out.is_terminal:
    _out.width = 200  # Lines need not wrap in a file or a pipe.


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str, style: str = "") -> None:
    _out.print(Text(printable(text), style), soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A heading that begins with `>` marks a column of numbers."""
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        is_number = column.startswith(">")
        drawn.add_column(
            column.removeprefix(">"),
            justify="right" if is_number else "left",
            no_wrap=is_number,
            overflow="fold",
        )
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    _out.print(drawn)


def bar(share: float, width: int = 24) -> Text:
    whole, eighths = divmod(round(share * width * 8), 8)
    if _out.options.ascii_only:
        return Text("#" * whole)
    return Text("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip(), "dark_orange")


def _progress(*columns: progress.ProgressColumn) -> progress.Progress:
    label = progress.TextColumn("{task.description}", markup=False)
    return progress.Progress(
        progress.SpinnerColumn(),
        label,
        *columns,
        console=_err,
        transient=True,
        disable=not _err.is_terminal,
        refresh_per_second=4,
    )


def transfers() -> progress.Progress:
    return _progress(progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())


def steps() -> progress.Progress:
    return _progress(progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())


@contextmanager
def waiting(text: str) -> Iterator[None]:
    with _progress(progress.TimeElapsedColumn()) as shown:
        shown.add_task(printable(text), total=None)
        yield

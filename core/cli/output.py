"""What commands print: one JSON value or text on stdout, and everything else on stderr."""

import contextlib
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import typer
from pydantic_core import to_jsonable_python

from ..common.operation import Progress
from ..common.records import Record

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_PROGRESS_SECONDS = 10
_CELL = 36

as_json = False
T = TypeVar("T")


def printable(text: str) -> str:
    """Replace control characters, so that a model's or a file's text cannot drive the terminal."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def result(value: Any, text: str | Callable[[], str]) -> None:
    if as_json:
        print(json.dumps(to_jsonable_python(value)))
    elif shown := (text if isinstance(text, str) else text()):
        print(printable(shown))


def fail(record: Record, code: str, message: str, text: str = "") -> NoReturn:
    """Print a result that is a failure, with an `error` field in its JSON, and exit with 1."""
    result(record.model_dump() | {"error": {"code": code, "message": message}}, text)
    raise typer.Exit(1)


def remark(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    remark(*(f"Warning: {warning}" for warning in warnings))


def note_cut(shown: int, total: int | None, what: str, how: str) -> None:
    """Say that a list is not whole, if it is not. `total` is None where it is only known that there are more."""
    if total is None:
        remark(f"The list is cut at {shown:,}, and there are more {what}. {how}")
    elif shown < total:
        remark(f"{shown:,} of {total:,} {what} are shown. {how}")


def number(value: float | None, spec: str = ".3f") -> str | None:
    return None if value is None else format(value, spec)


def cell(text: str | None) -> str | None:
    """Shorten a text to one line that suits a table."""
    line = " ".join((text or "").split())
    return (line if len(line) <= _CELL else line[: _CELL - 1] + "…") or None


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *(["-" if cell is None else " ".join(str(cell).split()) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a progress callback that draws a bar on a terminal, and prints an occasional line elsewhere."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False), bars.BarColumn())
    with bars.Progress(*columns, bars.TaskProgressColumn(), console=Console(stderr=True), transient=True) as bar:
        line = bar.add_task("", total=None, visible=False)
        yield lambda news: bar.update(
            line, description=printable(news.message), completed=news.done, total=news.total, visible=True
        )


def tracked(call: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
    """Make one of the client's long calls, showing its progress."""
    with progress() as show:
        return call(*arguments, on_progress=show, **options)


def _progress_lines() -> Callable[[Progress], None]:
    last_topic, last_time = "", 0.0

    def show(news: Progress) -> None:
        nonlocal last_topic, last_time
        topic = news.message.partition(" · ")[0]
        if topic != last_topic or time.monotonic() - last_time >= _PLAIN_PROGRESS_SECONDS:
            last_topic, last_time = topic, time.monotonic()
            remark(f"{news.message} ({news.done / news.total:.0%})" if news.done and news.total else news.message)

    return show

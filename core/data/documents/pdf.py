"""Reads a PDF with PDFium, in a process of its own: it is not thread-safe, and a small file can exhaust it."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import psutil

from ...common.operation import OperationContext, in_background
from ...common.units import GB, format_bytes, plural
from ..readers.records import BadFileError, SourceFile
from .blocks import Block
from .pdf_layout import PdfLayout
from .pdf_survey import PdfPage, PdfSurvey

MAX_PAGES = 10_000
MAX_MEMORY_BYTES = GB
MAX_PAGE_SECONDS = 60
_PAGES_NAMED = 10
_DAMAGED = "is a damaged or incomplete PDF. Fetch it again, or print it to a new PDF."
_OCR = "Run OCR on it, for example with ocrmypdf, and use the result."


def read_pdf(path: Path, source: SourceFile, scratch: Path, task: OperationContext) -> Iterator[Block]:
    """Yield a PDF's blocks. Its pages are kept on disk, since they are laid out by what all of them have in common."""
    survey, has_text, scanned = PdfSurvey(), False, []
    with (scratch / "pages").open("w+b") as kept:
        with contextlib.closing(_worker_output(path, task)) as output:
            head = _checked(json.loads(next(output, "{}")))
            for number, line in enumerate(output, start=1):
                task.report(f"Reading {source.name} · page {number:,}", number, head["pages"])
                survey.add(PdfPage.of(number, json.loads(line)))
                kept.write(line)
        kept.seek(0)
        layout = PdfLayout(survey, head["outline"])
        for number, line in enumerate(kept, start=1):
            page = survey.without_margins(PdfPage.of(number, json.loads(line)))
            has_text |= bool(page.lines)
            scanned += [number] * (page.has_picture and not page.lines)
            yield from layout.add(survey.without_contents(page))
        yield from layout.end()
    if scanned and not has_text:
        raise BadFileError(f"has no text that can be read, and is probably scanned. {_OCR}")
    if scanned:
        pages = ", ".join(map(str, scanned[:_PAGES_NAMED])) + "…" * (len(scanned) > _PAGES_NAMED)
        source.warn(f"No text could be read on {plural(len(scanned), 'page')} ({pages}), which may be scanned. {_OCR}")


def _checked(head: dict[str, Any]) -> dict[str, Any]:
    if head.get("encrypted"):
        raise BadFileError("is encrypted. Open it with its password, and save a copy without one.")
    if "pages" not in head:
        raise BadFileError(_DAMAGED)
    if head["pages"] > MAX_PAGES:
        raise BadFileError(f"has {head['pages']:,} pages, and the limit is {MAX_PAGES:,}. Split it.")
    return head


def _worker_output(path: Path, task: OperationContext) -> Generator[bytes, None, None]:
    """Yield the worker's lines. It is killed on a cancel, and if a page takes too much memory or time."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("pdf_worker.py")), str(path)]
    done, heard = threading.Event(), time.monotonic()

    def watch() -> str | None:
        with contextlib.suppress(psutil.Error):
            try:
                while not done.wait(0.05) and not task.stop.is_set():
                    if psutil.Process(worker.pid).memory_info().rss > MAX_MEMORY_BYTES:
                        return f"{format_bytes(MAX_MEMORY_BYTES)} of memory"
                    if time.monotonic() - heard > MAX_PAGE_SECONDS:
                        return f"{MAX_PAGE_SECONDS} seconds"
            finally:
                worker.kill()
        return None

    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as worker:
        assert worker.stdout
        excess = in_background(watch, name="pdf-watch")
        try:
            for line in worker.stdout:
                if line.endswith(b"\n"):
                    yield line
                heard = time.monotonic()
            worker.wait()
        finally:
            done.set()
    task.check()
    if limit := excess.result():
        raise BadFileError(
            f"has a page that takes over {limit} to read. Print it to a new PDF, or leave that page out."
        )
    if worker.returncode:
        raise BadFileError(_DAMAGED)

"""Importing a document of 100 and of 1,000 pages: peak memory.

    .venv/bin/python -m tests.benchmarks.documents [--generate]

Each figure is from a fresh engine that is sent the file, cuts it into passages and indexes them. It is the largest
sum of the resident sizes of the engine and the processes that it starts, sampled every 20 ms. A page has a heading and
about 500 words. With --generate, a stand-in teacher also writes rows from every passage.
"""

import argparse
import random
import string
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from greenroom.core.client import Client
from tests.support.aux_models import playing
from tests.support.documents import Text, lines, paragraph, write_docx, write_pdf
from tests.support.teachers import Capable


def sections(count):
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 8))) for _ in range(20_000)]
    for number in range(1, count + 1):
        sentences = [f"{' '.join(draw.choices(words, k=14)).capitalize()}." for _ in range(36)]
        yield f"Section {number}", [" ".join(sentences[start : start + 6]) for start in range(0, 36, 6)]


def pdf_page(number, title, texts):
    page = [Text("A long manual", 40), Text(title, 90, size=16)]
    for text in texts:
        page += lines(textwrap.fill(text, 95), page[-1].y + 22)
    return [*page, Text(str(number), 760)]


def write_document(path, count):
    found = sections(count)
    if path.suffix == ".pdf":
        return write_pdf(path, (pdf_page(number, *section) for number, section in enumerate(found, start=1)))
    if path.suffix == ".docx":
        parts = (paragraph(title, "berschrift1") + "".join(map(paragraph, texts)) for title, texts in found)
        return write_docx(path, "".join(parts))
    heading, body = ("<h1>{}</h1>", "<p>{}</p>") if path.suffix == ".html" else ("# {}\n\n", "{}\n\n")
    path.write_text("".join(heading.format(title) + "".join(map(body.format, texts)) for title, texts in found))
    return path


def resident_mb(engine):
    total = 0
    for process in (engine, *engine.children(recursive=True)):
        try:
            # Until a child has started its own program, it shares the engine's memory.
            total += process.memory_info().rss * (process is engine or process.cmdline() != engine.cmdline())
        except psutil.Error:
            continue
    return total / 2**20


def import_rows(client, path):
    return client.inspect_data(client.add_documents(path)).rows


def generate_rows(client, path):
    with playing(client, teacher=Capable()):
        return client.generate_data("teacher", documents=path).rows


def measure(path, make_rows):
    """Return the rows, and the megabytes before and at the peak."""
    with Client.connect(path.parent / "home") as client, ThreadPoolExecutor(1) as pool:
        try:
            engine = psutil.Process(client.info().pid)
            peak = idle = resident_mb(engine)
            work = pool.submit(make_rows, client, path)
            while not work.done():
                peak = max(peak, resident_mb(engine))
                time.sleep(0.02)
            return work.result(), idle, peak
        finally:
            client.stop_engine()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["pdf", "docx", "html", "md", "txt"])
    parser.add_argument("--pages", type=int, default=1000, help="and a tenth of it")
    parser.add_argument("--generate", action="store_true")
    options = parser.parse_args()
    print(f"{'':6}{'pages':>7}{'rows':>10}{'idle MB':>9}{'peak MB':>9}")
    for ending in options.formats:
        for count in (options.pages // 10, options.pages):
            with tempfile.TemporaryDirectory() as name:
                path = write_document(Path(name) / f"manual.{ending}", count)
                rows, idle, peak = measure(path, generate_rows if options.generate else import_rows)
            print(f"{ending:6}{count:7,}{rows:10,}{idle:9.0f}{peak:9.0f}", flush=True)


if __name__ == "__main__":
    main()

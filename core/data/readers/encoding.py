"""Bytes as text. What is neither Unicode nor plainly Western European is refused, not guessed."""

import codecs
import re
from pathlib import Path
from typing import TextIO

from .records import BadFileError, Warn

_CHUNK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ESCAPED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
_PUNCTUATION = "\u00a0«»…\u2018’“”–—€".encode("cp1252")
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x19]")


def open_text(path: Path, warn: Warn) -> TextIO:
    """Line ends become \\n. Undecodable bytes become lone surrogates, for which their row is later skipped."""
    return path.open(encoding=_encoding(path, warn), errors="surrogateescape")


def _encoding(path: Path, warn: Warn) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    if len(_BINARY.findall(head)) > max(4, len(head) / 20):
        raise BadFileError("is not text, nor a format that Greenroom reads. Save it as CSV, JSON Lines or xlsx.")
    foreign = _where_not_utf8(path)
    if foreign is None:
        return "utf-8"
    _require_western(foreign)
    warn("It is not UTF-8, and was read as Windows-1252. If accents look wrong, save it as UTF-8.")
    return "cp1252"


def _where_not_utf8(path: Path) -> bytes | None:
    """A stretch that is in another encoding; None if the file is UTF-8, though perhaps with a few damaged bytes."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    good, bad, sample = 0, 0, b""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            text = decoder.decode(chunk)
            if not text.isascii():
                good += _DECODED.subn("", text)[1]
                bad += _ESCAPED.subn("", text)[1]
                sample = sample or (chunk if bad else b"")
    return sample if bad > good else None


def _require_western(sample: bytes) -> None:
    # Western text has an accent here and there; other scripts are such bytes throughout.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample.translate(None, _PUNCTUATION))]
    if sum(length for length in runs if length >= 4) > 0.3 * sum(runs):
        from charset_normalizer import from_bytes

        likely = from_bytes(sample).best()
        guess = f" (perhaps {likely.encoding})" if likely else ""
        raise BadFileError(f"is in an encoding that cannot be told for certain{guess}. Save it as UTF-8.")

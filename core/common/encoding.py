"""Detects and names the encoding of a user's text file."""

import codecs
import subprocess
import sys
from typing import Annotated, BinaryIO

from pydantic import AfterValidator

from .errors import InvalidInputError
from .units import MB

_BLOCK = 512
_SMALL_FILE = 2 * MB


def codec_name(name: str) -> str:
    """Return an encoding's canonical name, such as `Windows-1250` for `cp1250`."""
    try:
        "a".encode(name.strip())
    except (LookupError, ValueError):
        raise InvalidInputError(
            f"{name[:80]!r} is not a text encoding. Give a name such as utf-8, windows-1250 or shift_jis."
        ) from None
    return codecs.lookup(name.strip()).name.replace("cp125", "Windows-125")


Encoding = Annotated[str, AfterValidator(codec_name)]


def _without_ascii_runs(file: BinaryIO) -> bytearray:
    """Sample the blocks that are not ASCII: chardet scores only a start, and the first accent may come late."""
    sample, non_ascii = bytearray(), True
    while len(sample) < _SMALL_FILE and (block := file.read(_BLOCK)):
        follows, non_ascii = non_ascii, not block.isascii()
        if follows or non_ascii:
            sample += block
    return sample


def detect_encoding(file: BinaryIO) -> str | None:
    """Return the whole file's encoding according to chardet, or None if it is not text."""
    # To chardet, a terminal's colour codes are a sign of a binary file.
    sample = _without_ascii_runs(file).replace(b"\x1b[", b"  ")
    if file.tell() < _SMALL_FILE:
        import chardet

        found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_SMALL_FILE)["encoding"]
    else:
        # The same call in a process of its own, so that a long import does not hold chardet's 30 MB of tables.
        command = [sys.executable, "-P", "-m", "chardet", "--minimal", "--encoding-era", "modern_web"]
        found = subprocess.run(command, input=sample, capture_output=True, check=True).stdout.decode().strip()
    return None if found in (None, "None") else codec_name(str(found))

"""Files on the client's side: the engine may be on another machine."""

import contextlib
import io
import json
import os
import re
import secrets
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..common.encoding import codec_name, detect_encoding
from ..common.errors import InvalidInputError, NotFoundError
from ..common.home import user_path

StrPath = str | os.PathLike[str]
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FENCED = re.compile(r"\s*```\w*[ \t]*(\n.*\n)```\s*", re.DOTALL)
_STRING_OR_SPACE = re.compile(
    r"""(#.*|"{3}(?s:\\.|[^\\])*?"{3,5}|'{3}(?s:.)*?'{3,5}|"(?:\\.|[^"\\\n])*"|'.*?')|[\xa0\u202f\u3000]"""
)


def label(path: Path | str) -> str:
    """Return a file's name as valid Unicode, which it need not be on disk."""
    return os.fsencode(path).decode(errors="replace")


def open_file(path: StrPath) -> BinaryIO:
    try:
        return user_path(path).open("rb")
    except FileNotFoundError:
        raise NotFoundError(f"There is no file at {path}. Check the path.") from None
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}. Give a file that you can open.") from None


def read_text(path: StrPath, encoding: str | None = None) -> str:
    with open_file(path) as file:
        data = file.read()
    try:
        if encoding := encoding or detect_encoding(io.BytesIO(data)):
            return data.decode(codec_name(encoding)).removeprefix("\ufeff")
    except UnicodeError:
        raise InvalidInputError(f"{path} is cut short, or is not {encoding}. Save it again as UTF-8.") from None
    raise InvalidInputError(f"{path} is not text. Save it again as UTF-8.")


def read_toml(path: StrPath) -> dict[str, Any]:
    """Read a TOML file, even one pasted from a web page or a chat: in a Markdown fence, or with no-break spaces."""
    text = re.sub(r"\r\n?", "\n", read_text(path))
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    try:
        return tomllib.loads(_STRING_OR_SPACE.sub(lambda found: found[1] or " ", text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}. Correct it.") from None


def read_adapter(folder: StrPath) -> tuple[dict[str, Any], Path]:
    """Return the configuration of a PEFT adapter, and the path of its weights."""
    root = user_path(folder)
    config_file, weights = root / "adapter_config.json", root / "adapter_model.safetensors"
    if not config_file.is_file():
        raise NotFoundError(f"There is no adapter_config.json in {root}. Give the folder that PEFT saved.")
    if not weights.is_file() and not (weights := weights.with_suffix(".bin")).is_file():
        raise NotFoundError(
            f"There is no adapter_model.safetensors or adapter_model.bin in {root}. Give the folder that PEFT saved."
        )
    with open_file(config_file) as file:
        try:
            config = json.load(file)
        except ValueError:
            config = None
    if not isinstance(config, dict):
        raise InvalidInputError(f"{config_file} is not a JSON object. Save the adapter again.")
    return config, weights


def absolute_model(model: str, *, remote: bool) -> str:
    """Make a local model folder's path absolute, since the engine has another working directory.

    A remote engine has other folders too, so it gets the text as it is.
    """
    if remote:
        return model
    path = user_path(model.strip())
    return str(path.resolve()) if model.strip() and os.path.isdir(path) else model  # noqa: PTH112 - never raises


@contextlib.contextmanager
def writing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Write a file atomically, so that a failure leaves whatever was there."""
    beside = user_path(path).absolute().with_name(f".greenroom-{secrets.token_hex(4)}")
    try:
        beside.touch(0o600 if private else 0o666)
        with beside.open("w+b") as file:
            yield file
        beside.replace(user_path(path))
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        with contextlib.suppress(OSError):
            beside.unlink()


def sink_for(out: StrPath | BinaryIO) -> contextlib.AbstractContextManager[BinaryIO]:
    return writing(Path(out)) if isinstance(out, str | os.PathLike) else contextlib.nullcontext(out)


def suffix_of(out: StrPath | BinaryIO) -> str:
    return Path(out).suffix.lower() if isinstance(out, str | os.PathLike) else ""

"""A Hub dataset as a JSON Lines file, through `datasets`."""

import json
import re
from pathlib import Path

from ..schema.errors import GreenroomError, InvalidInputError, NotFoundError, UnavailableError
from ..schema.task import Task
from .readers.records import MAX_UNPACKED_BYTES

_SPEC = re.compile(r"(?P<id>.+?)(:(?P<config>[\w.-]+))?(@(?P<split>[\w.-]+))?")


def fetch_dataset(spec: str, target: Path, task: Task) -> list[str]:
    """`spec` is ID[:CONFIG][@SPLIT]; the id may also be a dataset's folder. Returns remarks for the user."""
    parts = _SPEC.fullmatch(spec.strip())
    if not parts:
        raise InvalidInputError("Give files, or a Hub dataset as owner/name[:CONFIG][@SPLIT].")
    task.report(f"Fetching {spec}")
    import datasets

    try:
        # Streamed: nothing is left in the library's cache, and a cancel is seen between rows.
        splits = datasets.load_dataset(parts["id"], parts["config"], streaming=True)
        split = parts["split"] or ("train" if "train" in splits else next(iter(splits)))
        if split not in splits:
            raise NotFoundError(f"{parts['id']} has no split '{split}'. It has: {', '.join(splits)}.")
        with target.open("wb") as file:
            for count, record in enumerate(splits[split].decode(False), start=1):
                file.write(json.dumps(record, default=lambda _: None).encode() + b"\n")
                if count % 500 == 0:
                    task.check()
                    task.report(f"Fetching {spec} · {count:,} records")
                if file.tell() > MAX_UNPACKED_BYTES:
                    raise InvalidInputError(f"{spec} is larger than Greenroom imports. Export a part of it.")
    except GreenroomError:
        raise
    except FileNotFoundError as error:
        raise NotFoundError(
            f"There is no file at {spec}, and no Hub dataset of that name can be read ({_first_line(error)}). "
            "Check the path or the id; for a gated or private dataset, run `hf auth login`."
        ) from None
    except (ValueError, RuntimeError) as error:
        raise InvalidInputError(
            f"{spec} cannot be loaded: {_first_line(error)} A config is named as ID:CONFIG."
        ) from None
    except Exception as error:
        raise UnavailableError(f"{spec} could not be fetched ({_first_line(error)}). Check the network.") from error
    others = [name for name in splits if name != split]
    return [f"Its {split} split was read, not: {', '.join(others)}."] if others and not parts["split"] else []


def _first_line(error: Exception) -> str:
    return " ".join(str(error).splitlines()[:2])[:400]

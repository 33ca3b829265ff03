"""Downloads a Hub dataset as JSON Lines files, through `datasets`."""

import json
import re
from pathlib import Path
from typing import Any

from ..common.errors import GreenroomError, InvalidInputError, NotFoundError, UnavailableError
from ..common.operation import OperationContext
from .readers.records import MAX_UNPACKED_BYTES, SourceFile, class_names, with_class_names
from .split_names import split_named

_SPEC = re.compile(r"(?P<id>.+?)(:(?P<config>[\w.-]+))?(@(?P<split>[\w.-]+))?")


def _chosen(splits: list[str], wanted: str | None) -> list[str]:
    """Return the split to train on, and then the one to validate on, if it has one."""
    if wanted:
        return [wanted]
    training = "train" if "train" in splits else next((s for s in splits if split_named(s) == "train"), splits[0])
    held_out = [split for split in splits if split_named(split) == "held out" and split_named(training) == "train"]
    # A test split is best kept for the gate.
    return [training, *sorted(held_out, key=lambda split: "test" in split)[:1]]


def _save(rows: Any, target: Path, spec: str, task: OperationContext) -> None:
    classes = class_names(rows.features.to_dict() if rows.features else {})
    with target.open("wb") as file:
        for count, record in enumerate(rows.decode(False), start=1):
            file.write(json.dumps(with_class_names(record, classes), default=lambda _: None).encode() + b"\n")
            if count % 500 == 0:
                task.check()
                task.report(f"Fetching {spec} · {count:,} records")
            if file.tell() > MAX_UNPACKED_BYTES:
                raise InvalidInputError(f"{spec} is larger than Greenroom imports. Export a part of it.")


def fetch_dataset(spec: str, folder: Path, task: OperationContext) -> tuple[list[SourceFile], list[str]]:
    """Download ID[:CONFIG][@SPLIT], where the id may also be a folder. Return the files, and remarks for the user."""
    if not (parts := _SPEC.fullmatch(spec.strip())):
        raise InvalidInputError("Give files, or a Hub dataset as owner/name[:CONFIG][@SPLIT].")
    task.report(f"Fetching {spec}")
    import datasets

    files = []
    try:
        # Streamed: nothing is left in the library's cache, and a cancel is seen between rows.
        splits = datasets.load_dataset(parts["id"], parts["config"], streaming=True)
        chosen = _chosen(list(splits), parts["split"])
        for place, split in enumerate(chosen):
            if split not in splits:
                raise NotFoundError(f"{parts['id']} has no split '{split}'. It has: {', '.join(splits)}.")
            files.append(SourceFile(f"{split}.jsonl", folder / str(place), "utf-8", held_out=bool(place)))
            _save(splits[split], files[-1].path, spec, task)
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
    others = [] if parts["split"] else [name for name in splits if name not in chosen]
    return files, [f"The rows were read from {' and '.join(chosen)}, not: {', '.join(others)}."] if others else []


def _first_line(error: Exception) -> str:
    return " ".join(str(error).splitlines()[:2])[:400]

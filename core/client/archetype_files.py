"""Reads archetypes from Greenroom's TOML files and npcpy's .npc files."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from ..common.errors import InvalidInputError
from ..common.home import user_path
from .files import StrPath, read_text, read_toml

_LOCAL_PROVIDERS = (None, "transformers", "huggingface", "hf")


def read_archetypes(source: StrPath) -> tuple[list[dict[str, Any]], list[str]]:
    """Read a .toml or .npc file, or a folder of .npc files. Return fields for `add_archetypes`, and warnings."""
    path = user_path(source)
    if path.is_dir() or path.suffix.lower() == ".npc":
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() == ".npc") if path.is_dir() else [path]
        if not files:
            raise InvalidInputError(f"{path} holds no .npc file. Give a .npc or .toml file, or a team's folder.")
        warnings: list[str] = []
        return [_read_npc(file, warnings) for file in files], warnings
    document = read_toml(path)
    items = document.get("archetypes", [document])
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise InvalidInputError(f"{path} should hold one archetype's keys, or an [[archetypes]] table for each.")
    return items, []


def _read_npc(path: Path, warnings: list[str]) -> dict[str, Any]:
    import yaml

    try:
        # The base loader leaves every value as text, so a name such as `no` or `007` stays one.
        fields = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        # Not the error's own text, which quotes the file and could show a key.
        place = f" near line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InvalidInputError(f"{path} is not valid YAML{place}. Correct it.") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("primary_directive"), str):
        raise InvalidInputError(f"{path} has no primary_directive, which becomes the system prompt. Add one.")
    given = {key: value for key, value in fields.items() if isinstance(value, str) and value not in ("", "null", "~")}
    letters = unicodedata.normalize("NFKD", given.get("name", path.stem)).encode("ascii", "ignore").decode()
    found = {"name": re.sub(r"\s+", "-", letters.strip()), "system_prompt": fields["primary_directive"].strip()}
    if "/" in given.get("model", "") and given.get("provider") in _LOCAL_PROVIDERS:
        found["base"] = given["model"]
    elif "model" in given:
        warnings.append(f"{path.name}: its model, {given['model']}, is not a Hub id to load here, so it was not kept.")
    if dropped := sorted(fields.keys() - {"name", "primary_directive", "model", "provider"}):
        warnings.append(f"{path.name}: not imported: {', '.join(dropped)}.")
    return found

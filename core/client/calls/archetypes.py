"""The client's calls for archetypes, and reading them from Greenroom's TOML and npcpy's .npc files."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...common.errors import InvalidInputError
from ...common.home import user_path
from ...common.records import Record
from ...schema.archetypes import Archetype, Pack
from ...schema.names import clean_name
from ..files import StrPath, absolute_model, read_adapter, read_text, read_toml
from .base import Calls, archetype_path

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


class ArchetypeCalls(Calls):
    def archetypes(self) -> list[Archetype]:
        return self._transport.many(Archetype, "GET", "/archetypes")

    def archetype(self, name: str) -> Archetype:
        return self._transport.one(Archetype, "GET", archetype_path(name))

    def add_archetype(self, name: str, /, *, adapter: StrPath | None = None, **fields: Any) -> Archetype:
        """Add an archetype with the fields of `NewArchetype`. A PEFT `adapter` becomes its live first version."""
        body = {"name": clean_name(name), **self._archetype_fields(fields)}
        if adapter is not None:
            config, weights = read_adapter(adapter)
            body["adapter"] = {"config": config, "weights": self._upload(weights).id}
        return self._transport.one(Archetype, "POST", "/archetypes", body)

    def add_archetypes(self, archetypes: Sequence[Mapping[str, Any]]) -> list[Archetype]:
        """Add all of them or none. Each holds the fields of `NewArchetype`."""
        body = [self._archetype_fields(item) for item in archetypes]
        return self._transport.many(Archetype, "POST", "/archetypes/import", body)

    def edit_archetype(self, name: str, /, **changes: Any) -> Archetype:
        """Change an archetype, with the fields of `ArchetypeChanges`."""
        return self._transport.one(Archetype, "PATCH", archetype_path(name), self._archetype_fields(changes))

    def remove_archetype(self, name: str) -> None:
        """Remove an archetype, and move its versions to the home's trash folder."""
        self._transport.call("DELETE", archetype_path(name))

    def packs(self) -> list[Pack]:
        return self._transport.many(Pack, "GET", "/packs")

    def _archetype_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        plain = {key: value.model_dump() if isinstance(value, Record) else value for key, value in fields.items()}
        if isinstance(base := fields.get("base"), str | os.PathLike):
            plain["base"] = absolute_model(str(base), remote=self._transport.remote)
        return plain

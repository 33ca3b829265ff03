"""The client's calls for archetypes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.records import Record
from ...schema.archetypes import Archetype, Pack
from ...schema.names import clean_name
from ..files import StrPath, absolute_model, read_adapter
from .base import Calls, archetype_path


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

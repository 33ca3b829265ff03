"""The archetype's definition that is stored with a copy, so that an empty home can pull it."""

import os
import time
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from ...common.errors import InvalidInputError
from ...common.records import Record
from ...models.bases import is_folder
from ...schema.archetypes import Archetype, ContextLength, Persona
from ...schema.models import Quantization
from ...store.objects.artifacts import METADATA, ArtifactStore, Copy
from ...store.store import Store

R = TypeVar("R", bound=Record)


class Definition(Persona):
    """An archetype without its backends and its recording, which are each home's own choice."""

    system_prompt: str
    base: str
    quantization: Quantization
    context_length: ContextLength | None = None

    @classmethod
    def of(cls, archetype: Archetype) -> "Definition":
        return cls.model_validate(archetype.model_dump(include=set(cls.model_fields)))


def read_metadata(kind: type[R], artifacts: ArtifactStore, copy: Copy, folder: Path) -> R:
    try:
        return kind.model_validate_json((folder / METADATA).read_bytes())
    except (FileNotFoundError, ValidationError, InvalidInputError):
        raise artifacts.damaged(copy, f"{METADATA} cannot be read") from None


def ensure_archetype(store: Store, name: str, definition: Definition) -> bool:
    """Create the archetype if it is missing, and say whether it was. A pull needs no hub, so its base is unchecked."""
    with store.database.transaction():
        if name in store.archetypes.names():
            return False
        fields = definition.model_dump() | {"name": name, "color": store.archetypes.next_color()}
        store.archetypes.save(Archetype(**fields, created_at=time.time()))
        store.events.note("archetype", f"Added {name}.")
        return True


def base_warnings(base: str) -> list[str]:
    if is_folder(base) and not os.path.isdir(base):  # noqa: PTH112 - never raises
        return [f"Its base is the folder {base}, which is not on this machine. Put the model there before using it."]
    return []

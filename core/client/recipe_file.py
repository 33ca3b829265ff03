"""A recipe as a user saves it: its keys, with the archetype and the data that it is for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..common.errors import InvalidInputError
from ..common.home import user_path
from ..schema.data import DataQuery
from ..schema.recipe import DATA_KEYS
from .files import StrPath, read_toml


def stages_in(keys: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a recipe's stages, leaving anything malformed for the recipe's own check."""
    stages = keys.get("stages")
    return [stage for stage in stages if isinstance(stage, dict)] if isinstance(stages, list) else []


def data_of_stages(keys: dict[str, Any]) -> str | None:
    """Return the last stage's data to stand for the run's, if every stage has its own."""
    stages = stages_in(keys)
    return str(stages[-1]["data"]) if stages and all(stage.get("data") for stage in stages) else None


def plays(keys: dict[str, Any]) -> bool:
    """Return whether a recipe names an environment, and so may do without data."""
    return any(one.get("environment") for one in (keys, *stages_in(keys)))


@dataclass(frozen=True)
class RecipeFile:
    archetype: str | None = None
    data: str | None = None
    validation_data: str | None = None
    map: dict[str, str] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments for `Client.train`."""
    encoding: str | None = None
    """The encoding of the data files."""

    @classmethod
    def read(cls, path: StrPath) -> Self:
        """Read a recipe file, resolving its paths against its folder. Hub ids and dataset ids are left as they are."""
        keys, folder = read_toml(path), user_path(path).parent
        for stage in stages_in(keys):
            stage |= {key: _source(stage, key, folder) for key in DATA_KEYS if key in stage}
        data, held_out = (_source(keys, key, folder) for key in DATA_KEYS)
        columns = DataQuery.parse({"map": _take(keys, "map", dict) or {}}).map
        return cls(_take(keys, "archetype", str), data, held_out, columns, keys, _take(keys, "encoding", str))


def _source(keys: dict[str, Any], key: str, folder: Path) -> str | None:
    source: str | None = _take(keys, key, str)
    return str(folder / source) if source and (folder / source).exists() else source


def _take(keys: dict[str, Any], key: str, kind: type) -> Any:
    value = keys.pop(key, None)
    if value is not None and not isinstance(value, kind):
        raise InvalidInputError(f"In a recipe, `{key}` must be {'a table' if kind is dict else 'text in quotes'}.")
    return value

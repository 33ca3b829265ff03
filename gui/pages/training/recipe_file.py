"""A recipe file for the form, with its data imported."""

from pathlib import Path
from typing import NamedTuple

from greenroom.core.client import Client, Recipe
from greenroom.core.client.recipe_file import RecipeFile, data_of_stages, stages_in
from greenroom.core.schema.recipe import DATA_KEYS


class Opened(NamedTuple):
    archetype: str | None
    dataset: str | None
    validation_dataset: str | None
    columns: dict[str, str]
    recipe: Recipe


def open_recipe(client: Client, path: Path) -> Opened:
    def imported(source: str | None) -> str | None:
        return source and (
            client.add_dataset(source, encoding=saved.encoding).id if saved.encoding else client.dataset_id(source)
        )

    saved = RecipeFile.read(path)
    # Both first, so that a typing mistake costs no import.
    Recipe.parse(saved.keys)
    archetype = saved.archetype and client.archetype(saved.archetype).name
    for stage in stages_in(saved.keys):
        stage |= {key: imported(stage[key]) for key in DATA_KEYS if key in stage}
    data = imported(saved.data) or data_of_stages(saved.keys)
    return Opened(archetype, data, imported(saved.validation_data), saved.map, Recipe.parse(saved.keys))

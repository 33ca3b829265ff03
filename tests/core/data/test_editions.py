"""A stored dataset keeps its rows, their positions and its edits, whatever later releases would make of its files.

`first-edition.tar.xz` is a home without indexes, and each dataset's rows as the release that made it (d16aebb) gave
them. Nearly every file in it is read otherwise when it is imported today.
"""

import json
import tarfile
from pathlib import Path

import pytest

from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.data.manager import DatasetManager
from greenroom.core.schema.data import NewDataset
from greenroom.core.store.store import Store


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("first-edition.tar.xz")) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(tmp_path / "earlier")
    store = Store(Home.find(tmp_path / "earlier" / "home"), {})
    yield store, json.loads((tmp_path / "earlier" / "rows.json").read_text())
    store.database.close()


def assert_unchanged(store, recorded):
    for dataset in recorded:
        table = DatasetManager(store).open(dataset["id"], dataset["map"], OperationContext())
        rows = [table.detail(place).model_dump(mode="json", exclude={"held_out"}) for place in range(table.size)]
        assert (rows, table.held_out) == (dataset["rows"], set()), dataset["name"]


def imported_again(store, dataset):
    files = []
    for name, path in store.datasets.files(dataset):
        (upload := store.staging.new_transfer()).write_bytes(path.read_bytes())
        files.append({"upload": upload.name, "name": name})
    return DatasetManager(store).add(NewDataset(name=dataset.name, files=files), OperationContext())


def test_its_rows_are_as_they_were_once_the_indexes_are_rebuilt(stored):
    assert_unchanged(*stored)


def test_importing_its_file_again_gives_todays_rows_and_leaves_it_alone(stored):
    store, recorded = stored
    before = {dataset.name: dataset for dataset in store.datasets.all() if not dataset.original}
    after = {name: imported_again(store, dataset) for name, dataset in before.items()}
    assert_unchanged(store, recorded)
    assert "Przesyłka" in str(
        DatasetManager(store).open(after["polish.csv"].id, {}, OperationContext()).report().preview
    )
    # A file that reads as it did is still the dataset that suites and runs name.
    same = {name for name in before if before[name].id == after[name].id}
    assert same == {"clean.csv", *(name for name in before if name.startswith("utf"))}
    assert [imported_again(store, dataset).id for dataset in before.values()] == [new.id for new in after.values()]

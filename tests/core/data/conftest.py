import json

import pytest

from greenroom.core.common.operation import OperationContext
from greenroom.core.data.manager import DatasetManager
from greenroom.core.schema.data import NewDataset


@pytest.fixture
def manager(store):
    return DatasetManager(store)


@pytest.fixture
def table(store, manager):
    """Import bytes, text, or records as JSON Lines, and open the result."""

    def open_table(content, name="data.jsonl", encoding=None, **columns):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        upload = store.staging.new_transfer()
        upload.write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = manager.add(
            NewDataset(name=name, files=[{"upload": upload.name, "name": name}], encoding=encoding), OperationContext()
        )
        return manager.open(dataset.id, columns, OperationContext())

    return open_table


@pytest.fixture
def read(table):
    """The usable rows, and the skipped ones as {row: reason}."""

    def read(*arguments, **columns):
        found = table(*arguments, **columns)
        return list(found.contents(found.positions())), {skip.row: skip.reason for skip in found.report().skipped}

    return read

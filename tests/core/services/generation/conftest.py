import contextlib
import io
import json

import pytest

from tests.support.aux_models import playing


@pytest.fixture
def teach(client):
    """Make the archetype `teacher` of a function, and return its server."""
    with contextlib.ExitStack() as stack:
        yield lambda teacher: stack.enter_context(playing(client, teacher=teacher))


@pytest.fixture
def rows_of(client):
    def rows_of(dataset):
        client.export_data(dataset, sink := io.BytesIO())
        return list(map(json.loads, sink.getvalue().splitlines()))

    return rows_of

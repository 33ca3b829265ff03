"""An export from an engine in the test's own process."""

from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.exports import VersionExportRequest
from greenroom.core.services.exports.versions import VersionExporter


def export(driver, target, kind, parent, **fields):
    """Returns the folder, which is named after the format."""
    engine, request = driver.engine, VersionExportRequest(target=target, format=kind, **fields)
    made = VersionExporter(engine.store, engine.bases, engine.pool, request, OperationContext()).run()
    (parent / kind).mkdir()
    for file in made.files:
        with engine.store.staging.take_transfer(file.id) as path:
            path.rename(parent / kind / file.name)
    return parent / kind

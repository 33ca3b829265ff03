"""An earlier commit's engine, to measure beside this one."""

import io
import os
import subprocess
import tarfile
from unittest import mock

from greenroom.core.client import Client


def connect(home, commit=None):
    """Start an engine in a home. With a commit, it runs that commit's code."""
    if not commit:
        return Client.connect(home)
    archive = subprocess.run(["git", "archive", commit, "core", "gui", "resources"], check=True, capture_output=True)
    folder = home.with_suffix(".code")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "greenroom", filter="data")
    with mock.patch.dict(os.environ, PYTHONPATH=str(folder)):
        return Client.connect(home)

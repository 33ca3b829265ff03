"""A home is private, says plainly when it cannot be written, and has one engine."""

import os
import stat
import subprocess
import sys

import pytest

from greenroom.core.api.server import serve
from greenroom.core.client import Client
from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.home import Home

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("before", [0o755, 0o750, 0o711, 0o777])
def test_a_home_that_was_there_already_is_closed_to_other_users(tmp_path, before):
    (root := tmp_path / "old").mkdir()
    root.chmod(before)
    assert mode(Home.find(root).root) == 0o700


@pytest.mark.parametrize("is_anothers", [False, True])
def test_a_shared_folder_is_refused_and_left_as_it_was(tmp_path, monkeypatch, is_anothers):
    (root := tmp_path / "shared").mkdir()
    root.chmod(before := 0o777 if is_anothers else 0o1777)
    monkeypatch.setattr(os, "geteuid", lambda: root.stat().st_uid + is_anothers)
    with pytest.raises(InvalidInputError, match="other users could read"):
        Home.find(root)
    assert mode(root) == before


@pytest.mark.parametrize(
    "use",
    [
        Client.connect,
        lambda root: Client.connect(root, start=False),
        lambda root: serve(Home.find(root), host=None, port=0, transient=True, on_ready=print),
    ],
    ids=["status", "stop", "serve"],
)
def test_a_read_only_home_gets_a_plain_error(tmp_path, monkeypatch, use):
    (root := tmp_path / "kept").mkdir(mode=0o500)
    if os.geteuid() == 0:
        # Root may write anywhere.
        access = os.access
        monkeypatch.setattr(os, "access", lambda path, *rest, **more: path != root and access(path, *rest, **more))
    with pytest.raises(InvalidInputError, match="it is read-only"):
        use(root)
    assert not list(root.iterdir())


def test_with_its_lock_file_deleted_a_home_still_has_one_engine(home):
    with Client.connect(home) as first:
        Home.find(home).engine_lock.unlink()
        command = [sys.executable, "-m", "greenroom.core.cli", "serve", "--transient"]
        second = subprocess.run(command, env=os.environ | {"GREENROOM_HOME": str(home)}, capture_output=True, text=True)
        assert second.returncode and "already running" in second.stderr
        with Client.connect(home) as other:
            assert other.info().pid == first.info().pid

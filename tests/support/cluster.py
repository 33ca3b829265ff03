"""A Ray cluster for tests. Ray listens on every address and probes clouds' metadata hosts whatever it is told,
so one is started only in a network namespace that has nothing but loopback, which `run.py test --all` makes."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from greenroom.core.training.launchers.process_guard import guarded_process
from tests.support.engines import eventually

NODE = "127.0.0.1:6379"
CLIENT = "ray://127.0.0.1:10001"


def require_isolation():
    pytest.importorskip("ray")
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != [
        "lo"
    ] or "GREENROOM_TEST_ISOLATED" not in os.environ:
        pytest.skip("needs a network namespace of its own")


@contextlib.contextmanager
def cluster(monkeypatch):
    """One node with two processors. Its home is its own, so it shares no folder with an engine by accident."""
    require_isolation()
    # Short, as Ray keeps sockets in it.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": folder}
        quiet |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        for name, value in quiet.items():
            monkeypatch.setenv(name, value)
        root = str(Path(__file__).parents[2])
        own = {"HOME": folder, "GLOO_SOCKET_IFNAME": "lo", "AWS_EC2_METADATA_DISABLED": "true"}
        own["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
        output = Path(folder, "head.log")
        with guarded_process(__name__, [], own, output) as head:
            eventually(lambda: head.poll() is not None or "Ray runtime started" in output.read_text(), 200)
            assert head.poll() is None, output.read_text()
            yield psutil.Process(head.pid)


if __name__ == "__main__":
    from greenroom.core.training.launchers.process_guard import exit_with_parent, leave

    exit_with_parent()
    options = ["--head", "--block", "--node-ip-address=127.0.0.1", "--port=6379", "--ray-client-server-port=10001"]
    options += ["--num-cpus=2", "--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=200000000"]
    leave(subprocess.call([Path(sys.executable).with_name("ray"), "start", *options], stdin=subprocess.DEVNULL))

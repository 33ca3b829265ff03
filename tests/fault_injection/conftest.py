"""These tests use the real window, and the command line in the test's own process."""

import pytest

from greenroom.core.cli.main import run
from tests.fault_injection.faults import CrashPoint
from tests.gui.conftest import open_window  # noqa: F401 - a fixture


@pytest.fixture(scope="module")
def crash_point(tmp_path_factory):
    return CrashPoint(tmp_path_factory.mktemp("crash-point"))


@pytest.fixture
def refusal(capsys):
    """Run a command that must fail. Returns what it said."""

    def command(*arguments):
        assert run([str(argument) for argument in arguments]) == 1
        return capsys.readouterr().err

    return command

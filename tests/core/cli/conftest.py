import json

import pytest

from greenroom.core.cli.main import run


@pytest.fixture
def text(client, capsys):
    """Run a command against the shared engine. Returns what it printed."""

    def command(*arguments, code=0):
        exit_code = run([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert exit_code == code, printed.err
        return printed

    return command


@pytest.fixture
def cli(text):
    """The same with --json. Returns the one value on stdout."""
    return lambda *arguments, code=0: json.loads(text(*arguments, "--json", code=code).out)

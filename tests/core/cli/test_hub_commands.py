"""The commands that search the Hub, tidy the cache and publish, with an engine of their own on a stand-in."""

import io
import json
import sys

from greenroom.core.cli.main import run
from tests.support.hub import listed
from tests.support.hub_files import add_archetype, add_version, cache_model


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_search_remove_and_publish(hub_server, store, home, tmp_path, capsys, monkeypatch):
    def command(*arguments, code=0, answer=""):
        monkeypatch.setattr(sys, "stdin", Terminal(answer))
        exit_code, printed = run(arguments), capsys.readouterr()
        assert exit_code == code, printed.err
        return printed

    add_archetype(store, "ada", "maker/absent")
    add_version(store, "ada")
    spare = cache_model(tmp_path / "cache", "maker/spare")
    hub_server.listing = [listed(f"maker/tiny-{n}", 1_500_000, gated="auto") for n in range(26)]
    printed = command("model", "search", "maker", "tiny")
    assert printed.out.splitlines()[1].split()[:6] == ["maker/tiny-0", "1.5M", "2.9", "MB", "apache-2.0", "fits"]
    assert "gated" in printed.out and "--page 2" in printed.err
    assert len(json.loads(command("model", "search", "tiny", "--page", "2", "--json").out)["models"]) == 1

    assert "maker/spare  language model" in command("model", "cache").out
    assert "shared with your other programs" in command("model", "remove", "maker/spare", answer="n\n", code=1).err
    assert spare.exists()
    assert "and no other model" in command("model", "remove", "maker/spare", answer="y\n").out
    assert not spare.exists()

    card = command("publish", "ada", "--card").out
    command("publish", "ada", code=2)
    assert card in command("publish", "ada", "me/ada", answer="n\n", code=1).err
    assert not hub_server.repositories
    assert "private repository" in command("publish", "ada", "me/ada", answer="y\n").out
    assert hub_server.repositories["me/ada"].files["README.md"].decode() == card
    made = json.loads(command("publish", "ada@v1.0.0", "open", "--public", "--yes", "--json").out)
    assert made["url"] == f"{hub_server.url}/me/open" and not hub_server.repositories["me/open"].private

    hub_server.refusals["/api/"] = 429
    assert "too many requests" in command("model", "search", "tiny", code=1).err
    hub_server.close()
    printed = command("model", "search", "qwen3-8b")
    assert "Qwen/Qwen3-8B" in printed.out and "cannot be reached" in printed.err

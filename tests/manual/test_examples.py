"""Runs the manual's `sh` and `python` blocks, in order, but for those fenced as `sh no-run` or `python no-run`.

The tiny base stands in for each model of the catalogue, and one server for every address on loopback. `train` is given
further keys to suit that base. A block that starts with a file's name is saved as that file.
"""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from greenroom.core.client import Client
from tests.support import keyring, manual
from tests.support.aux_models import playing
from tests.support.engines import stop_engine, wipe
from tests.support.manual import PAGES, ROOT, TUTORIAL
from tests.support.servers import StandIn

pytestmark = pytest.mark.skipif(not (shutil.which("bash") and shutil.which("curl")), reason="needs bash and curl")

TOPICS = [page for page in PAGES[1:] if page != TUTORIAL and any(block.runs for block in manual.blocks(page))]
SHORT = "--set max_steps=2 --set max_completion_length=4 --set max_length=4096 --set num_generations=2"
MESSAGES = [f"Where is parcel {number}?" for number in range(20)]

PAIRING = {"docs/guides/chat.md": "triage", "docs/guides/trajectories.md": "critic"}


def table(header, rows):
    return "".join(f"{line}\n" for line in (header, *rows))


def lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


FILES = {
    "tickets.csv": table("message,queue", (f"{message},shipping" for message in MESSAGES)),
    "held-out.csv": table("message,queue", (f"Where is parcel {number}?,shipping" for number in range(20, 32))),
    "sums.csv": table("prompt,response", (f"What is {number} + {7 - number}?,7" for number in range(4))),
    "scored.csv": table("prompt,response,reward", ("Hello,Hello!,1", "Hello,Go away.,0")),
    "worked-examples.jsonl": lines({"prompt": f"{n} + 1?", "completion": f"It is {n + 1}."} for n in range(8)),
    "outcomes.json": next(
        block.code for block in manual.blocks("docs/guides/trajectories.md") if block.language == "json"
    ),
    "pairs.jsonl": lines({"prompt": message, "chosen": "shipping", "rejected": "bug"} for message in MESSAGES),
}


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    from tests.support.models import make_base

    cache = tmp_path_factory.mktemp("hub")
    # A token is a byte, so an episode needs a longer context than the usual tiny base has.
    base = make_base(cache / "base", max_position_embeddings=8192)
    catalogue = tomllib.loads(manual.text("resources/catalogue.toml"))
    for entry in catalogue["models"]:
        folder = cache / f"models--{entry['model'].replace('/', '--')}"
        shutil.copytree(base, folder / "snapshots" / ("a" * 40))
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text("a" * 40)
    return cache


@pytest.fixture(scope="module")
def server():
    stand_in = StandIn("qwen3:4b")
    yield stand_in
    stand_in.stop()


class Reader:
    """Someone who types a page in: one folder, one shell's variables and one Python session."""

    def __init__(self, folder, server, monkeypatch):
        self.folder, self._server, self._monkeypatch = folder, server, monkeypatch
        self.session = {}

    def follow(self, page, with_train):
        blocks = manual.blocks(page)
        for block in blocks:
            if block.file:
                where = Path(os.environ["GREENROOM_HOME"]) if block.language == "python" else self.folder
                (where / block.file).parent.mkdir(exist_ok=True)
                (where / block.file).write_text(block.code, encoding="utf-8")
        for block in blocks:
            if block.runs:
                code = re.sub(r"http://127\.0\.0\.1:\d+", self._server.url, block.code)
                if block.language == "sh":
                    self._shell(code, with_train)
                else:
                    exec(compile(re.sub(r"max_steps=\d+", "max_steps=2", code), page, "exec"), self.session)

    def _shell(self, code, with_train):
        python, kept = shlex.quote(sys.executable), self.folder / ".variables"
        script = f"""
            set -e -o pipefail
            greenroom() {{
                echo "$ greenroom $*" >&2
                if [ "$1" = train ]; then set -- "$@" {with_train}; fi
                {python} -P -m greenroom.core.cli "$@"
            }}
            \n{code}
            {python} -c 'import json, os; print(json.dumps(dict(os.environ)))' > {shlex.quote(str(kept))}
        """
        # With nothing else on PATH, a block that lacks its `no-run` fails, and installs or starts nothing.
        path = {"PATH": str(self.folder / ".bin")}
        subprocess.run(
            [shutil.which("bash"), "-c", script], stdin=subprocess.DEVNULL, env=os.environ | path, check=True
        )
        for name, value in json.loads(kept.read_text()).items():
            if name not in os.environ:
                self._monkeypatch.setenv(name, value)


@pytest.fixture
def reader(request, tmp_path, hub_cache, server, monkeypatch, never_the_users_home):
    folder = tmp_path / "work"
    shutil.copytree(ROOT / "resources" / "samples", folder / "resources" / "samples")
    (folder / ".bin").mkdir()
    (folder / ".bin" / "curl").symlink_to(shutil.which("curl"))
    variables = {"GROQ_API_URL": server.url, "NO_PROXY": "127.0.0.1"}
    if not request.node.get_closest_marker("real_model"):
        variables |= {"HF_HUB_CACHE": hub_cache, "HF_HUB_OFFLINE": 1}
    variables |= {"XDG_DATA_HOME": tmp_path / "data", "XDG_CONFIG_HOME": tmp_path / "config", **keyring.VARIABLES}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(folder)
    return Reader(folder, server, monkeypatch)


@pytest.fixture(scope="module")
def examples_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples-home")
    yield folder
    stop_engine(folder)


@pytest.fixture
def client(reader, examples_home, monkeypatch):
    """Set up what the manual's index says that the examples assume. The pages share an engine, wiped after each."""
    monkeypatch.setenv("GREENROOM_HOME", str(examples_home))
    for name, content in FILES.items():
        (reader.folder / name).write_text(content)
    with Client.connect() as client:
        client.update_settings(max_tokens=8)
        for name in ("triage", "trader", "solver", "suspect", "critic"):
            client.add_archetype(name, system_prompt="Answer.", rubric={"goal": "Be right."})
        # triage's second version must pass the gate, and solver must outdo critic for their traces to make pairs.
        for name, data, steps in (
            ("triage", "tickets.csv", 1),
            ("triage", "tickets.csv", 30),
            ("solver", "sums.csv", 10),
        ):
            client.wait_for_run(client.train(name, data, max_steps=steps, learning_rate=0.01).run)
        client.add_suite("triage", "held-out", "held-out.csv")
        shutil.copytree(examples_home / "versions" / "triage" / "v1.0.1", reader.folder / "my-lora")
        for window in ("2026-01-31T14:00", "current"):
            for reply in ("Buy.", "Sell."):
                messages = [{"role": "user", "content": "ACME is up."}, {"role": "assistant", "content": reply}]
                client.add_trajectory("trader", messages=messages, window_id=window)
        reader.session["client"] = client
        yield client
    for name in ("GREENROOM_URL", "GREENROOM_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with Client.connect() as client:
        wipe(client)
    shutil.rmtree(examples_home / "plugins", ignore_errors=True)


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.timeout(3600)
def test_the_tutorial(reader, home):
    """As it is written. A tiny base could only guess the queues, which the gate refuses."""
    reader.follow(TUTORIAL, "")
    assert reader.session["reply"].model == "support-triage@v1.0.1"
    with Client.connect() as client:
        assert client.archetype("support-triage").live_version == "v1.0.0"
        assert [entry.gate for entry in client.release_history("support-triage") if entry.gate] == ["passed"]


def test_the_readme(reader, home, capfd):
    reader.follow("README.md", SHORT)
    assert re.search(r"support-triage@v1.0.0 · \d+% confident · local", capfd.readouterr().err)


@pytest.fixture
def whole_replies(page, client):
    """The tiny base never ends a reply, so it makes no pairs. On the pages that need some, a server answers for it."""
    answers = itertools.cycle((7, 0))
    with (
        playing(client, sums=lambda _: f"Final answer: {next(answers)}")
        if page in PAIRING
        else contextlib.nullcontext()
    ):
        if page in PAIRING:
            client.edit_archetype(PAIRING[page], backends=["far=sums", "local"])
        yield


@pytest.mark.slow
@pytest.mark.parametrize("page", TOPICS)
def test_a_page(page, reader, client, whole_replies):
    earlier = {run.run for run in client.runs()}
    reader.follow(page, SHORT)
    # A command that fails has raised; a run that Python waited for has not.
    with Client.connect() as fresh:
        assert not [run.error for run in fresh.runs() if run.status == "failed" and run.run not in earlier]

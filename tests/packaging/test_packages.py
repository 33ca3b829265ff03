"""What is built from the tree, installed outside it with only the libraries that it declares."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from greenroom.core.common.version import VERSION

ROOT = Path(__file__).parents[2]
FOLDERS = ("core", "gui", "resources")
# No index, and no constraint of the machine's: nothing may be fetched.
PIP = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_NO_CACHE_DIR": "1"}
TOUR = """
import sys
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication
from greenroom.gui import __main__ as entry
from greenroom.gui.shell import window

def look():
    (shown,) = (widget for widget in QApplication.topLevelWidgets() if isinstance(widget, window.Window))
    if not shown.context.store.archetypes.value:
        return QTimer.singleShot(50, look)
    for name in window.PAGES:
        shown.go(name)
        shown.grab()
    print(entry.__file__, shown.context.store.archetypes.value[0].name, shown.windowIcon().pixmap(32).width(), sep="|")
    shown.leave()
    QApplication.quit()

def fail(*error):
    sys.__excepthook__(*error)
    QApplication.exit(1)

sys.excepthook, show = fail, window.Window.show
window.Window.show = lambda self: (show(self), QTimer.singleShot(0, look))
sys.exit(entry.main())
"""


def call(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | PIP | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The tree as it would be committed. A build leaves files behind, so it is a copy."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs a checkout")
    folder = tmp_path_factory.mktemp("source")
    for name in call("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, folder / name)
    return folder


def build(kind, folder, out):
    call(sys.executable, "-c", f"import setuptools.build_meta as m; m.build_{kind}({str(out)!r})", cwd=folder)
    (made,) = out.iterdir()
    return made


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """By way of the sdist, so that this lacks nothing either."""
    unpacked = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(build("sdist", source, tmp_path_factory.mktemp("sdist"))) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(unpacked)
    assert (unpacked / f"greenroom-{VERSION}" / "packaging" / "run.py").exists()
    return build("wheel", unpacked / f"greenroom-{VERSION}", tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_every_file_of_the_three_folders_and_nothing_else(wheel, source):
    with zipfile.ZipFile(wheel) as archive:
        names, info = set(archive.namelist()), f"greenroom-{VERSION}.dist-info/"
        assert "License-Expression: Apache-2.0" in archive.read(f"{info}METADATA").decode()
    files = (path for folder in FOLDERS for path in (source / folder).rglob("*") if path.is_file())
    assert {name for name in names if not name.startswith(info)} == {
        f"greenroom/{path.relative_to(source).as_posix()}" for path in files if path.suffix != ".pyc"
    }
    assert f"{info}licenses/LICENSE" in names
    assert wheel.name.endswith("-py3-none-any.whl")


def link_libraries(wanted, folder):
    """Those installed here, and what they need in turn: not the tests' own, and not the editable install."""
    queue, seen = [(Requirement(text), "") for text in wanted], set()
    while queue:
        needed, within = queue.pop()
        if (needed.marker and not needed.marker.evaluate({"extra": within})) or str(needed) in seen:
            continue
        seen.add(str(needed))
        library = metadata.distribution(needed.name)
        queue += [(Requirement(text), extra) for text in library.requires or [] for extra in ("", *needed.extras)]
        for top in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            with contextlib.suppress(FileExistsError):
                (folder / top).symlink_to(library.locate_file(top))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_does_the_main_job_when_installed(way, wheel, source, tiny_base, home, tmp_path):
    place, libraries = tmp_path / "my env", tmp_path / "libraries"
    venv.create(place, symlinks=os.name == "posix")
    paths = sysconfig.get_paths("venv", vars={"base": place, "platbase": place})
    libraries.mkdir()
    declared = metadata.PathDistribution(zipfile.Path(wheel, f"greenroom-{VERSION}.dist-info/")).requires
    link_libraries(["pip", "setuptools", *declared], libraries)
    Path(paths["purelib"], "libraries.pth").write_text(str(libraries))
    python = shutil.which("python", path=paths["scripts"])
    if way == "git":
        author = ("-c", "user.name=test", "-c", "user.email=test@invalid", "-c", "commit.gpgsign=false")
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "All of it"]):
            call("git", *command, cwd=source)
    what = wheel if way == "wheel" else f"git+{source.as_uri()}"
    call(python, "-m", "pip", "install", "--no-build-isolation", what, cwd=tmp_path)

    def greenroom(*arguments):
        command = shutil.which("greenroom", path=paths["scripts"])
        return json.loads(call(command, *arguments, "--json", cwd=tmp_path, XDG_DATA_HOME=str(tmp_path / "share")))

    greenroom("archetype", "import", "everyday", "--base", tiny_base)
    greenroom("archetype", "add", "ada", "--base", tiny_base)
    assert greenroom("train", "ada", "--sample", "--set", "max_steps=2")["status"] == "completed"
    assert greenroom("chat", "ada", "Hello", "--max-tokens", 4)["version"] == "v1.0.0"
    entry, name, icon = call(python, "-c", TOUR, cwd=tmp_path, QT_QPA_PLATFORM="offscreen").strip().split("|")
    assert (Path(entry).is_relative_to(place), name, icon) == (True, "ada", "32")
    if sys.platform == "linux":
        assert str(python) in Path(greenroom("desktop", "install")["written"][0]).read_text()
    assert greenroom("stop") == {"stopped": True}

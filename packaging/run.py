#!/usr/bin/env python3
"""Set Greenroom up in .venv if need be, then run it. Needs only Python 3.11 or newer.

python3 packaging/run.py [ARGS]                run `greenroom ARGS`; with none, open the window
python3 packaging/run.py test [PYTEST ARGS]    lint, types, layers and tests
python3 packaging/run.py test --all            the slow integration tests too, with what they need
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / ("python.exe" if os.name == "nt" else "python")
PINS = ROOT / "packaging" / "constraints.txt"
NOTHING_COLLECTED = 5
STAMP = VENV / "greenroom-pins"
TORCH_INDEX = "GREENROOM_TORCH_INDEX"
# Real servers for the tests: the program, its package and its folder. Only Linux on x86-64 has these builds.
PROGRAMS = (
    ("llama-server", "llama.cpp=9222=cpu_mkl_h261e0c4_0", VENV / "llama.cpp"),
    ("weed", "seaweedfs=4.18=hfc2019e_0", VENV / "seaweedfs"),
)
# Libraries for the tests, each pinned in packaging/NAME.txt and installed into .venv/NAME.
APART_FOR_ALL = ("atropos", "sentence-transformers")
APART = ("openenv", "s3", *(["triton"] if sys.platform == "linux" else []))
NODE_PACKAGES = ("ai@6.0.347", "@ai-sdk/openai@3.0.141", "zod@4.6.7")

# What Qt loads at run time -> its package on Debian or Ubuntu, Fedora, and Arch.
QT_LIBRARIES = {
    "libEGL.so.1": ("libegl1", "mesa-libEGL", "libglvnd"),
    "libGL.so.1": ("libgl1", "mesa-libGL", "libglvnd"),
    "libglib-2.0.so.0": ("libglib2.0-0", "glib2", "glib2"),
    "libfontconfig.so.1": ("libfontconfig1", "fontconfig", "fontconfig"),
    "libdbus-1.so.3": ("libdbus-1-3", "dbus-libs", "dbus"),
    "libxkbcommon-x11.so.0": ("libxkbcommon-x11-0", "libxkbcommon-x11", "libxkbcommon-x11"),
    "libxcb-cursor.so.0": ("libxcb-cursor0", "xcb-util-cursor", "xcb-util-cursor"),
    "libxcb-icccm.so.4": ("libxcb-icccm4", "xcb-util-wm", "xcb-util-wm"),
    "libxcb-keysyms.so.1": ("libxcb-keysyms1", "xcb-util-keysyms", "xcb-util-keysyms"),
    "libxcb-shape.so.0": ("libxcb-shape0", "libxcb", "libxcb"),
    "libxcb-xinerama.so.0": ("libxcb-xinerama0", "libxcb", "libxcb"),
}
FONT = ("fonts-dejavu-core", "dejavu-sans-fonts", "ttf-dejavu")
INSTALLERS = ("apt-get install -y", "dnf install -y", "pacman -S --needed")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def call(*command: object, why: str, env: dict[str, str] | None = None) -> None:
    """Set-up speaks on stderr, so that `--json` output stays clean on a first run."""
    if subprocess.call([str(part) for part in command], stdin=subprocess.DEVNULL, stdout=sys.stderr, env=env):
        sys.exit(f"Error: {why}")


def wanted_stamp() -> str:
    pins = PINS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    # The install points at this folder, so a moved checkout needs a new one.
    return hashlib.sha256(pins + os.fsencode(ROOT)).hexdigest()


def noted(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def install() -> None:
    # Remembered, or a later pin would bring PyPI's build back.
    source = STAMP.with_name("greenroom-torch-index")
    index = os.environ.get(TORCH_INDEX, "").strip() or noted(source)
    if PYTHON.exists() and noted(STAMP) == wanted_stamp() and index == noted(source):
        return
    say("Installing Greenroom's libraries into .venv. This takes a few minutes, once.")
    if not (PYTHON.exists() and any(BIN.glob("pip*"))):
        why = "Python could not make .venv. On Debian or Ubuntu, run: sudo apt-get install python3-venv"
        call(sys.executable, "-m", "venv", "--clear", VENV, why=why)
    pip = (PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "--constraint", PINS)
    why = "pip could not install the libraries; its reason is above. Check the network and run this again."
    # By itself and first, so that nothing else chooses which build of torch arrives.
    torch = next(line for line in PINS.read_text(encoding="utf-8").splitlines() if line.startswith("torch=="))
    if index:
        # pip takes any build of a version for that version, so another one must be forced.
        again = ("--force-reinstall",) if index != noted(source) else ()
        unknown = f"pip could not install {torch} from {index}; its reason is above. Check {TORCH_INDEX}."
        call(*pip, "--no-deps", *again, "--index-url", index, torch, why=unknown)
        STAMP.unlink(missing_ok=True)
        source.write_text(index, encoding="utf-8")
    elif sys.platform == "win32" and shutil.which("nvidia-smi"):
        say(f"PyPI's torch for Windows cannot use your GPU. See {TORCH_INDEX} in docs/start/install.md.")
    call(*pip, torch, why=why)
    call(*pip, "--editable", f"{ROOT}[dev]", why=why)
    STAMP.write_text(wanted_stamp(), encoding="utf-8")


def missing_packages(column: int) -> list[str]:
    missing = []
    for library, packages in QT_LIBRARIES.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            missing.append(packages[column])
    if not any(Path("/usr/share/fonts").rglob("*.[ot]t[fc]")):
        missing.append(FONT[column])
    return list(dict.fromkeys(missing))


def provide_qt_libraries() -> None:
    if sys.platform != "linux":
        return
    column = next((index for index, line in enumerate(INSTALLERS) if shutil.which(line.split()[0])), None)
    missing = missing_packages(column or 0)
    if not missing:
        return
    if column is None:
        say(f"Qt may lack some system libraries. Debian calls them: {' '.join(missing)}")
        return
    command = f"sudo {INSTALLERS[column]} {' '.join(missing)}"
    if column != 0 or os.geteuid() != 0:
        sys.exit(f"The window needs some system libraries. Install them, then run this again:\n\n    {command}")
    say("Installing the system libraries that Qt needs.")
    why, quiet = f"apt failed. Try: {command}", {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    call("apt-get", "update", "-qq", why=why)
    call("apt-get", "install", "-y", "-qq", "--no-install-recommends", *missing, why=why, env=quiet)


def provide_program(program: str, package: str, folder: Path) -> None:
    """Its tests look on PATH and then in the folder, and skip without it: so a failure here stops nothing else."""
    stamp, micromamba = folder / "greenroom-pin", shutil.which("micromamba")
    if shutil.which(program) or not micromamba or (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return
    if noted(stamp) == package:
        return
    say(f"Installing {program} from conda-forge, for the tests, once.")
    shutil.rmtree(folder, ignore_errors=True)
    source = ("--override-channels", "-c", "conda-forge")
    try:
        call(micromamba, "create", "-y", "-q", "-p", folder, *source, package, why="micromamba failed.")
    except SystemExit:
        shutil.rmtree(folder, ignore_errors=True)
        say(f"micromamba could not install {program}, so its tests will be skipped.")
    else:
        stamp.write_text(package, encoding="utf-8")


def provide_apart(requirements: Path, folder: Path) -> None:
    """In a folder that only its own tests see, so that Greenroom cannot come to lean on what is in it."""
    stamp, pins = folder / "greenroom-pins", requirements.read_text(encoding="utf-8")
    if noted(stamp) == pins:
        return
    say(f"Installing {requirements.name}, for the tests, once.")
    shutil.rmtree(folder, ignore_errors=True)
    pip = (PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps")
    why = f"pip could not install {requirements.name}; its reason is above. Check the network and run this again."
    call(*pip, "--target", folder, "--requirement", requirements, why=why)
    stamp.write_text(pins, encoding="utf-8")


def provide_node_packages(folder: Path) -> None:
    """Install the AI SDK. Without npm its test is skipped."""
    stamp, pins, npm = folder / "greenroom-pins", " ".join(NODE_PACKAGES), shutil.which("npm")
    if npm and noted(stamp) != pins:
        why = "npm could not install the AI SDK; its reason is above."
        call(npm, "install", "--silent", "--ignore-scripts", "--prefix", folder, *NODE_PACKAGES, why=why)
        stamp.write_text(pins, encoding="utf-8")


def provide_ray() -> None:
    pip = (PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--constraint", PINS)
    call(*pip, "ray[train,client]", why="pip could not install Ray; its reason is above.")


def isolation() -> list[str] | None:
    """What goes before a command to give it a network of its own, with nothing but loopback."""
    inside = 'ip link set lo up && GREENROOM_TEST_ISOLATED=1 exec "$@"'
    for options in ("-n", "-rn") if shutil.which("unshare") else ():
        prefix = ["unshare", options, "sh", "-c", inside, "sh"]
        if not subprocess.call([*prefix, "true"], stderr=subprocess.DEVNULL):
            return prefix
    say("Ray's tests are skipped: they need Linux's unshare and ip, to keep a cluster off the network.")
    return None


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")))


def check_types() -> int:
    """mypy cannot follow the mapping of folders to packages, so it is shown a folder laid out as they install."""
    with tempfile.TemporaryDirectory() as temporary:
        view = Path(temporary) / "greenroom"
        view.mkdir()
        for name in ("core", "gui", "resources"):
            try:
                (view / name).symlink_to(ROOT / name, target_is_directory=True)
            except OSError:
                shutil.copytree(ROOT / name, view / name)
        command = [str(PYTHON), "-m", "mypy", "-p", "greenroom"]
        source = subprocess.call(command, cwd=ROOT, env={**os.environ, "MYPYPATH": temporary})
    return source or subprocess.call([PYTHON, "-m", "mypy", __file__], cwd=ROOT)


def test(pytest_arguments: list[str]) -> int:
    def tool(*command: object) -> int:
        # Tiny models gain nothing from threads, so each core runs tests of its own.
        return subprocess.call([str(part) for part in command], cwd=ROOT, env={"OMP_NUM_THREADS": "1", **os.environ})

    # The tests start hundreds of processes. Where Python may not cache bytecode, each would compile Greenroom again.
    tool(PYTHON, "-m", "compileall", "-q", "core", "gui", "tests/support")
    failures = {
        "ruff check": tool(BIN / "ruff", "check", "."),
        "ruff format": tool(BIN / "ruff", "format", "--check", "."),
        "mypy": check_types(),
        "import-linter": tool(BIN / "lint-imports"),
        "pytest": tool(
            PYTHON, "-m", "pytest", "-n", "auto", "--maxprocesses", 4, "--dist", "worksteal", *pytest_arguments
        ),
    }
    if "--all" in pytest_arguments and (prefix := isolation()):
        provide_ray()
        code = tool(*prefix, PYTHON, "-m", "pytest", *pytest_arguments, "-m", "isolated")
        failures["pytest, isolated"] = 0 if code == NOTHING_COLLECTED else code
    if failed := [name for name, code in failures.items() if code]:
        say(f"Failed: {', '.join(failed)}")
    return int(bool(failed))


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script may be the first thing that an old Python meets
        sys.exit(f"Greenroom needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    testing = arguments[:1] == ["test"]
    if testing or (not arguments and has_display()):
        provide_qt_libraries()
    install()
    if testing:
        for program in PROGRAMS:
            provide_program(*program)
        for name in APART:
            provide_apart(PINS.with_name(f"{name}.txt"), VENV / name)
        for name in APART_FOR_ALL if "--all" in arguments else ():
            provide_apart(PINS.with_name(f"{name}.txt"), VENV / name)
        if "--all" in arguments:
            provide_node_packages(VENV / "node")
        return test(arguments[1:])
    command = [str(PYTHON), "-P", "-m", "greenroom.core.cli", *arguments]
    if os.name == "posix":
        os.execv(PYTHON, command)
    with subprocess.Popen(command) as process:
        while True:
            # Ctrl+C reaches the command too, which decides what it means.
            with contextlib.suppress(KeyboardInterrupt):
                return process.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

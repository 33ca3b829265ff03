"""Finds and loads plug-ins: users' functions in the .py files of the home's plugins folder."""

import ast
import contextlib
import hashlib
import sys
import threading
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import InvalidInputError, did_you_mean
from ..store.plugins import Plugins

THREAD_SAFE = "THREAD_SAFE"
"""A file that sets this to True may be called from several threads at once."""


class Found(NamedTuple):
    name: str
    file: Path
    description: str


def scan(folder: Plugins, prefix: str) -> tuple[list[Found], dict[str, str]]:
    """List the top-level functions with this prefix, and what is wrong with any file. Runs none of the code."""
    found, problems = [], {}
    for file in sorted(folder.glob("[!.]*.py")):
        try:
            body = ast.parse(file.read_bytes(), file.name).body
        except (OSError, SyntaxError, ValueError) as error:
            problems[file.name] = f"plugins/{file.name} cannot be read: {error}."
            continue
        functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        found += [
            Found(name, file, (ast.get_docstring(node) or "").partition("\n")[0])
            for name, node in functions.items()
            if name.startswith(prefix)
        ]
    return found, problems


def find(folder: Plugins, prefix: str, name: str, built_in: Sequence[str] = ()) -> Found:
    """Find the one function of this name. `built_in` names the others of its kind, for the error."""
    found, problems = scan(folder, prefix)
    same = [one for one in found if one.name == name]
    if len(same) > 1:
        raise InvalidInputError(f"{name} is in both {same[0].file.name} and {same[1].file.name}. Rename one.")
    if same:
        return same[0]
    kind, known = prefix.removesuffix("_"), [*built_in, *(one.name for one in found)]
    listed = f" There are: {', '.join(known)}." if built_in else ""
    missing = f"There is no {kind} {name[:80]!r}.{did_you_mean(name, known)}{listed}"
    how = f"A {'plug-in' if built_in else kind} is a function named {prefix}… in a .py file in {folder}."
    raise InvalidInputError(" ".join([missing, *problems.values(), how]))


def describe_failure(error: BaseException, file: Path) -> str:
    """Describe an exception, with its line in the user's own file."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f"{type(error).__name__}: {error} (plugins/{file.name}{f', line {lines[-1]}' if lines else ''})"


class Plugin:
    """A plug-in file, run afresh each time, so that a correction needs no restart."""

    def __init__(self, file: Path, lock: "threading.Lock | None" = None) -> None:
        """Run the file. Those of one job share a `lock`, as they may share state through a module that both import."""
        self.file = file
        source = file.read_bytes()
        self.sha256 = hashlib.sha256(source).hexdigest()
        self._module = types.ModuleType(f"greenroom_plugin_{file.stem}")
        self._module.__file__ = str(file)
        # Dataclasses and pickling look a module up by its name.
        sys.modules[self._module.__name__] = self._module
        # Last, so that a plug-in can import its neighbours and never hides a library.
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        try:
            exec(compile(source, str(file), "exec", dont_inherit=True), vars(self._module))
        except (Exception, SystemExit) as error:
            raise InvalidInputError(f"A plug-in failed to load: {describe_failure(error, file)}. Correct it.") from None
        self.lock = None if vars(self._module).get(THREAD_SAFE) is True else lock or threading.Lock()
        """Held for each call. None if the file says that it is thread-safe."""

    def locked(self) -> contextlib.AbstractContextManager[object]:
        return self.lock or contextlib.nullcontext()

    def function(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(self._module, name)
        return function

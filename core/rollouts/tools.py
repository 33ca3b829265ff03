"""Tool plug-ins, which a model may call. Whatever goes wrong in a call goes back to the model as text."""

import asyncio
import inspect
import json
import re
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..common.errors import InvalidInputError, describe_problems
from ..common.operation import OperationContext, abandonable
from ..common.text import storable
from ..data.dialects.messages import Tools
from ..schema.traces import ToolInfo
from ..store.plugins import Plugins
from .plugins import Plugin, describe_failure, find, scan

PREFIX = "tool_"
PATIENCE_SECONDS = 60.0
MOST_CHARACTERS = 8000
_POLL_SECONDS = 0.1
_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Raises):\s*$|:param )", re.MULTILINE)


def list_tools(folder: Plugins) -> list[ToolInfo]:
    found, problems = scan(folder, PREFIX)
    return [
        *(ToolInfo(name=one.name, description=one.description, plugin=one.file.name) for one in found),
        *(ToolInfo(name=file, description="", plugin=file, problem=why) for file, why in problems.items()),
    ]


class _Tool:
    def __init__(self, name: str, plugin: Plugin) -> None:
        self._file, self.lock = plugin.file, plugin.lock
        try:
            function: Any = plugin.function(name)
            # Over a function, it checks and converts the arguments and then makes the call.
            self._checked: TypeAdapter[Any] = TypeAdapter(function)
            parameters = self._checked.json_schema()
            if parameters.get("type") != "object":
                raise TypeError("its parameters cannot all be given by name")
        except Exception as error:
            reason = re.split(r"\n|\. ", str(error))[0]
            raise InvalidInputError(
                f"{name} in plugins/{self._file.name} cannot be described to a model: {reason}. "
                "Give it named parameters of types that JSON has, such as str, int, float, bool, list and dict."
            ) from None
        text = inspect.getdoc(function) or ""
        for key, schema in parameters["properties"].items():
            schema.pop("title", None)
            if said := re.search(rf"^\s*(?::param )?{re.escape(key)}(?: \(.*?\))?: (.+)", text, re.MULTILINE):
                schema.setdefault("description", said[1])
        self.schema = {"name": name, "description": _SECTION.split(text)[0].strip(), "parameters": parameters}

    def run(self, arguments: Mapping[str, Any]) -> str:
        try:
            result = self._checked.validate_python(dict(arguments))
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except ValidationError as error:
            return f"Error: {describe_problems(error.errors())}"
        except (Exception, SystemExit) as error:
            return f"Error: {describe_failure(error, self._file)}"


class Toolbox:
    def __init__(self, names: Sequence[str], folder: Plugins) -> None:
        files = {name: find(folder, PREFIX, name).file for name in names}
        lock = threading.Lock()
        plugins = {file: Plugin(file, lock) for file in dict.fromkeys(files.values())}
        self._tools = {name: _Tool(name, plugins[file]) for name, file in files.items()}
        self.offered: Tools = [{"type": "function", "function": tool.schema} for tool in self._tools.values()]

    def call(self, name: str, arguments: Mapping[str, Any], task: OperationContext) -> str:
        """Run a tool and return its result as text. Thread-safe. Raises only if the task is stopped."""
        if (tool := self._tools.get(name)) is None:
            return f"Error: there is no tool {name[:80]!r}. The tools are: {', '.join(self._tools) or 'none'}."
        # Taken here, so that waiting is no part of the time allowed, and a call that hangs does not hold up the rest.
        while tool.lock and not tool.lock.acquire(timeout=_POLL_SECONDS):
            task.check()
        deadline = time.monotonic() + PATIENCE_SECONDS

        def check() -> None:
            task.check()
            if time.monotonic() > deadline:
                raise TimeoutError

        try:
            task.check()
            text = abandonable(lambda: tool.run(arguments), check, name=name, seconds=_POLL_SECONDS)
        except TimeoutError:
            return f"Error: {name} gave no result in {PATIENCE_SECONDS:g} seconds."
        finally:
            if tool.lock:
                tool.lock.release()
        rest = len(text) - MOST_CHARACTERS
        kept = storable(text[:MOST_CHARACTERS])
        return f"{kept}\n[{rest:,} more characters left out]" if rest > 0 else kept

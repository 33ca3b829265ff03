"""A run's recipe as a command or a file, and how runs differ."""

import shlex
import tomllib
from collections.abc import Iterable, Sequence
from typing import Any

import tomlkit

from ..common.units import plural
from ..schema.launching import LAUNCHER_KEYS
from ..schema.recipe import AUTOMATIC
from ..schema.training import Run


def as_asked(run: Run) -> Run:
    """Return a run without the data that its environment generated, so that a repeat generates its own.

    `dataset` is then empty.
    """
    made = [
        ran.dataset_name in (f"{stage.recipe.environment} tasks", f"{stage.recipe.environment} demonstrations")
        for ran, stage in zip(run.stages, run.recipe.in_stages(), strict=False)
    ]
    if not any(made):
        return run
    stages = [
        {key: value for key, value in keys.items() if not (dropped and key in ("data", "map"))}
        for keys, dropped in zip(run.recipe.stages, made, strict=False)
    ]
    changes: dict[str, Any] = {"dataset": "", "map": {}} if made[-1] else {}
    return run.model_copy(update=changes | {"recipe": run.recipe.model_copy(update={"stages": stages})})


def _keys(run: Run) -> dict[str, Any]:
    """Return the recipe keys that are not at their defaults, in a form that TOML can hold."""
    keys = run.recipe.model_dump(mode="json", exclude_defaults=True, exclude={"method"})
    if stages := keys.pop("stages", None):
        keys["stages"] = [
            {k: AUTOMATIC if v is None else _without_nulls(v) for k, v in stage.items()} for stage in stages
        ]
    return {key: _without_nulls(value) for key, value in keys.items()}


def _without_nulls(value: Any) -> Any:
    """Drop None values, which TOML lacks. In a table of options, a missing key means the same."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def inline_toml(value: Any) -> str:
    holder = tomlkit.array()
    holder.append(_without_nulls(value))
    return holder.as_string()[1:-1]


def toml_value(text: str) -> Any:
    """Parse a TOML value, or else return the text itself."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def tried_values(given: Iterable[tuple[str, str]]) -> dict[str, list[Any]]:
    """Parse a sweep's values, which have commas between them, by key. Written as TOML they may be lists themselves."""
    tries: dict[str, list[Any]] = {}
    for key, text in given:
        if not isinstance(values := toml_value(f"[{text}]"), list):
            values = [toml_value(part.strip()) for part in text.split(",") if part.strip()]
        tries.setdefault(key, []).extend(values)
    return tries


def recipe_command(run: Run) -> str:
    """Return the POSIX shell command that repeats a run. It names the data by id, so the file may have moved."""
    run = as_asked(run)
    words = ["greenroom", "train", run.archetype, "--method", run.recipe.method]
    words += ["--data", run.dataset] if run.dataset else []
    words += ["--validation-data", run.validation_dataset] if run.validation_dataset else []
    for role, column in run.map.items():
        words += ["--map", f"{role}={column}"]
    for key, value in _keys(run).items():
        words += ["--set", f"{key}={inline_toml(value)}"]
    return shlex.join(words)


def recipe_toml(run: Run) -> str:
    """Return a run's recipe as TOML, for `greenroom train --recipe`."""
    run = as_asked(run)
    head = {"archetype": run.archetype, "data": run.dataset, "validation_data": run.validation_dataset}
    given = {key: value for key, value in head.items() if value}
    return tomlkit.dumps(given | {"method": run.recipe.method} | _keys(run) | ({"map": run.map} if run.dataset else {}))


def differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Return each setting that differs among the runs, with its value in each."""

    def settings(run: Run) -> dict[str, Any]:
        facts = run.model_dump(include={"archetype", "base", "revision", "quantization", "system_prompt", "map"})
        data = {"data": f"{run.dataset_name} ({run.dataset[:8]})", "validation_data": run.validation_dataset}
        return facts | data | run.recipe.model_dump() | run.libraries

    each = [settings(run) for run in runs]
    values = {key: [one.get(key) for one in each] for found in each for key in found}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def launcher_of(run: Run) -> str | None:
    """Describe a run's launcher, or return None if the engine itself trains."""
    recipe = run.recipe
    workers = f", with {plural(recipe.team, 'worker')}" if recipe.launcher in LAUNCHER_KEYS["workers"] else ""
    return None if recipe.launcher == "thread" else f"launched by {recipe.launcher}{workers}"

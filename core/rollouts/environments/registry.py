"""Environments by name: the built-in ones, and plug-ins."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from ...schema.base import Input
from ...schema.environments import EnvironmentInfo, EnvironmentOption
from ...schema.errors import InvalidInputError, did_you_mean
from .deduction.game import Deduction, DeductionOptions
from .protocol import Environment


class _BuiltIn(NamedTuple):
    description: str
    options: type[Input]
    make: Callable[[Any], Environment]


_BUILT_IN = {
    "deduction": _BuiltIn("Play a suspect who keeps to a story under questioning.", DeductionOptions, Deduction),
}


def make_environment(name: str, options: Mapping[str, Any], plugins: Path) -> Environment:
    """Contacts no model and no server."""
    if built_in := _BUILT_IN.get(name):
        try:
            return built_in.make(built_in.options.parse(options))
        except InvalidInputError as error:
            raise InvalidInputError(f"In the options of the environment {name}: {error}") from None
    known = list(_BUILT_IN)
    raise InvalidInputError(
        f"There is no environment {name[:80]!r}.{did_you_mean(name, known)} There are: {', '.join(known)}."
    )


def list_environments(plugins: Path) -> list[EnvironmentInfo]:
    """Runs no plug-in."""
    return [
        EnvironmentInfo(name=name, description=built_in.description, options=_describe(built_in.options))
        for name, built_in in _BUILT_IN.items()
    ]


def _describe(options: type[Input]) -> list[EnvironmentOption]:
    return [
        EnvironmentOption(
            name=name,
            default=None if field.is_required() else field.default,
            description=field.description or "",
            required=field.is_required(),
            choices=list(get_args(field.annotation)) if get_origin(field.annotation) is Literal else [],
        )
        for name, field in options.model_fields.items()
    ]

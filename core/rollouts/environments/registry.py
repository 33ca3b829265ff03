"""Lists environments, built-in and plug-in, and makes one by name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, get_args, get_origin

from ...common.errors import InvalidInputError
from ...common.records import Input
from ...schema.atropos import ATROPOS
from ...schema.environments import EnvironmentInfo, EnvironmentOption
from ...store.plugins import Plugins
from ..plugins import find, scan
from .base import Environment
from .deduction.game import Deduction, DeductionOptions
from .market import Market, MarketOptions
from .openenv import MindFlayerOptions, OpenEnv, OpenEnvOptions
from .plugin_env import PREFIX, PluginEnvironment, describe_plugin


class _BuiltIn(NamedTuple):
    summary: str
    options: type[Input]
    make: Callable[[Any], Environment]


_BUILT_IN = {
    "deduction": _BuiltIn("Play a suspect who keeps to a story under questioning.", DeductionOptions, Deduction),
    "market": _BuiltIn("Trade predictions and perpetuals on the news. They settle late.", MarketOptions, Market),
    "openenv": _BuiltIn("Play any OpenEnv server.", OpenEnvOptions, partial(OpenEnv, "openenv")),
    "mindflayer": _BuiltIn("Play MindFlayer's OpenEnv server.", MindFlayerOptions, partial(OpenEnv, "mindflayer")),
}


def make_environment(name: str, options: Mapping[str, Any], plugins: Plugins) -> Environment:
    """Make an environment, without contacting a model or a server."""
    if name == ATROPOS:
        raise InvalidInputError(
            "Atropos's environments play outside Greenroom, so only GRPO can use them. For anything else, give data."
        )
    if built_in := _BUILT_IN.get(name):
        try:
            return built_in.make(built_in.options.parse(options))
        except InvalidInputError as error:
            raise InvalidInputError(f"In the options of the environment {name}: {error}") from None
    return PluginEnvironment(find(plugins, PREFIX, name, list(_BUILT_IN)), options)


def list_environments(plugins: Plugins) -> list[EnvironmentInfo]:
    """List the environments and their options, without running any plug-in."""
    found, problems = scan(plugins, PREFIX)
    return [
        *(EnvironmentInfo(name=n, description=b.summary, options=_describe(b.options)) for n, b in _BUILT_IN.items()),
        *map(describe_plugin, found),
        *(EnvironmentInfo(name=file, description="", plugin=file, problem=why) for file, why in problems.items()),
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

"""The recipe's options for Atropos, and the state of its queue during a run."""

from pydantic import Field

from ..common.records import Input, Record
from .backends import ServerUrl
from .environments import EnvironmentInfo, EnvironmentOption

ATROPOS = "atropos"
"""The environment name that makes a run take its rollouts from an Atropos server."""
_URL = "The API server's address. Unset: the atropos_api_url setting."


class AtroposOptions(Input):
    url: ServerUrl | None = Field(default=None, description=_URL)


class AtroposQueue(Record):
    url: str
    groups: int | None = Field(default=None, description="Groups that are in no batch yet. None if unknown.")
    published_step: int = Field(description="The step of the weights that serve NAME@training.")
    waiting_for: str | None = Field(default=None, description="What the trainer is waiting for, while it is idle.")


def atropos_info() -> EnvironmentInfo:
    """Describe Atropos for the training form. It is not listed among the local environments."""
    about = "An Atropos server, whose environments collect rollouts from NAME@training."
    return EnvironmentInfo(name=ATROPOS, description=about, options=[EnvironmentOption(name="url", description=_URL)])

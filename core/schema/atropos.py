"""Atropos as a recipe names it, and its queue as a run reports it."""

from pydantic import Field

from ..common.records import Input, Record
from .backends import ServerUrl
from .environments import EnvironmentInfo, EnvironmentOption

ATROPOS = "atropos"
"""In place of an environment's name: those that report to an Atropos server play, outside Greenroom."""
_URL = "The API server's address. Unset: the atropos_api_url setting."


class AtroposOptions(Input):
    url: ServerUrl | None = Field(default=None, description=_URL)


class AtroposQueue(Record):
    url: str
    groups: int | None = Field(default=None, description="Not yet made into batches. None: the server did not say.")
    published_step: int = Field(description="Of the weights that answer for NAME@training.")
    waiting_for: str | None = Field(default=None, description="While the trainer has nothing to learn from.")


def atropos_info() -> EnvironmentInfo:
    """For a form. It is not among the environments that can be played here."""
    about = "An Atropos server, whose environments play NAME@training."
    return EnvironmentInfo(name=ATROPOS, description=about, options=[EnvironmentOption(name="url", description=_URL)])

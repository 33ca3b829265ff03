"""What a run asks of other models: the recipe's limits, the projection, and what has been spent."""

from pydantic import Field

from .base import Input, Record
from .errors import GreenroomError


class BudgetKeys(Input):
    """They hold for the whole run."""


class Budget(Record):
    steps: int
    episodes: int = Field(description="Played or answered in the GRPO stages, validation included.")


class Spent(Record):
    calls: int = 0
    tokens: int = 0


class CapReachedError(GreenroomError):
    """A cap or a daily quota is spent. A run pauses, and no episode counts as failed for it."""

    code = "cap_reached"
    http_status = 429

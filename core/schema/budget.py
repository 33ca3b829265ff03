"""What a run asks of other models: the recipe's limits, the projection, and what has been spent."""

from pydantic import Field

from ..common.errors import GreenroomError
from ..common.records import Input, Record


class BudgetKeys(Input):
    """They hold for the whole run, which pauses before it would pass one."""

    cap_calls: int | None = Field(
        default=None, ge=1, le=10**15, description="Pause at this many calls to judges and other models."
    )
    cap_tokens: int | None = Field(
        default=None, ge=1, le=10**15, description="Pause at this many tokens, sent to them and received."
    )
    cap_cost: float | None = Field(default=None, gt=0, description="Pause at this many dollars, by backends' prices.")


class QuotaShare(Record):
    """What a run would take of one backend's quota."""

    backend: str
    calls: int
    tokens: int
    share_of_day: float | None = Field(description="Of the tighter daily limit; above 1, it takes more than a day.")
    least_seconds: float = Field(description="The time that the limits for a minute alone make it take.")


class Budget(Record):
    steps: int
    episodes: int = Field(description="Played or answered in the GRPO stages, validation included.")
    calls: int = Field(default=0, description="To other models, such as a judge. An estimate, as are the rest.")
    tokens: int = 0
    cost: float | None = Field(default=None, description="In dollars. None if no backend that it uses has prices.")
    quotas: list[QuotaShare] = []


class Spent(Record):
    calls: int = Field(default=0, description="Every attempt counts.")
    tokens: int = 0
    cost: float = Field(default=0, description="In dollars.")
    unreported_calls: int = Field(default=0, description="Their use is unknown, so each counts as the most possible.")


class CapReachedError(GreenroomError):
    """A cap or a daily quota is spent. A run pauses, and no episode counts as failed for it."""

    code = "cap_reached"
    http_status = 429


def dollars(amount: float) -> str:
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"

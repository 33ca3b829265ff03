"""A run's use of auxiliary models such as judges: the recipe's caps, the estimate, and what has been spent."""

from pydantic import Field

from ..common.errors import GreenroomError
from ..common.records import Input, Record


class BudgetKeys(Input):
    """The recipe's spending caps. They cover the whole run, which pauses before it would exceed one."""

    cap_calls: int | None = Field(
        default=None, ge=1, le=10**15, description="Pause at this many calls to judges and other models."
    )
    cap_tokens: int | None = Field(
        default=None, ge=1, le=10**15, description="Pause at this many tokens sent to and received from them."
    )
    cap_cost: float | None = Field(default=None, gt=0, description="Pause at this many dollars, at backends' prices.")


class QuotaShare(Record):
    """What a run would take of one backend's quota."""

    backend: str
    calls: int
    tokens: int
    share_of_day: float | None = Field(description="Its share of the tighter daily limit. Above 1, it takes days.")
    least_seconds: float = Field(description="The shortest time that the per-minute limits allow.")


class Budget(Record):
    steps: int
    episodes: int = Field(description="Episodes in the GRPO stages, including validation.")
    calls: int = Field(default=0, description="Estimated calls to other models, such as a judge.")
    tokens: int = 0
    cost: float | None = Field(default=None, description="In dollars. None if no backend that it uses has prices.")
    quotas: list[QuotaShare] = []


class Spent(Record):
    calls: int = Field(default=0, description="Calls made, including retries.")
    tokens: int = 0
    cost: float = Field(default=0, description="In dollars.")
    unreported_calls: int = Field(default=0, description="Calls with unknown usage, each counted at its maximum.")


class CapReachedError(GreenroomError):
    """A cap or a daily quota is spent. A run pauses, and no episode counts as failed for it."""

    code = "cap_reached"
    http_status = 429


def dollars(amount: float) -> str:
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"

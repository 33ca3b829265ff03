"""Market outcomes, from which the rewards of recorded trades and predictions are filled in."""

from typing import Annotated

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from ..common.records import Record
from ..common.windows import WindowId
from .names import Name

Price = Annotated[float, Field(ge=0)]


class _FromOutside(Record):
    """A record from another system, in camelCase or snake_case. Unknown keys, such as a question, are ignored."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_max_length=1000,
    )


class StockOutcome(_FromOutside):
    ticker: str
    start_price: Price | None = None
    end_price: Price | None = None
    change_percent: float | None = Field(default=None, description="Default: computed from the two prices.")

    @property
    def change(self) -> float | None:
        """Return the price change in percent, or None while it is unresolved."""
        if self.change_percent is None and self.start_price and self.end_price is not None:
            return 100 * (self.end_price - self.start_price) / self.start_price
        return self.change_percent


class PredictionOutcome(_FromOutside):
    market_id: str
    outcome: bool | str | None = Field(default=None, description="The side that won. Null or UNRESOLVED: none yet.")


class Outcomes(_FromOutside):
    window_id: WindowId | None = Field(default=None, description="Required for stocks: the hour of the change.")
    archetype: Name | None = None
    stocks: list[StockOutcome] = []
    predictions: list[PredictionOutcome] = []


class BackFill(Record):
    steps: int = Field(default=0, description="The number of steps whose reward changed.")
    trajectories: int = Field(default=0, description="The number of trajectories with such steps.")
    unresolved: int = Field(default=0, description="Predictions and positions that these outcomes do not settle.")

"""A seeded market of predictions and perpetuals, whose positions settle some rounds after they are taken."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import Field

from ...common.errors import InvalidInputError
from ...common.records import Input
from ...data.dialects.messages import Messages
from ..aux_models import AuxModelClient
from ..episode import play_through
from .base import Environment, Episode, Observation, TaskRow, bundled, draw_seeds, seed_of

MOST_STAKE, USUAL_STAKE = 1000, 500
LEVERAGE = 10
TIP_HOLDS = 0.8
"""How often a prediction goes the way of its news. Prices stay nearer to even, so news is worth following."""
DRIFT_PERCENT, NOISE_PERCENT = 5, 5
RULES = (
    f"You trade in a fictional market. Read the news, then reply with a side and a stake of up to {MOST_STAKE}, "
    f"such as 'yes {USUAL_STAKE}' or 'short {USUAL_STAKE}', or with 'hold'. Positions settle later."
)
_TASK = re.compile(r"market(?::([0-9]{1,19}))?")


class MarketOptions(Input):
    rounds: int = Field(default=4, ge=1, le=100, description="Each offers one prediction or one perpetual.")
    delay: int = Field(default=1, ge=0, le=100, description="Further rounds before a position settles.")


@dataclass(frozen=True)
class MarketOffer:
    name: str
    text: str
    favoured: str
    """The side that the news points to."""
    expected: dict[str, float]
    """For each side, the profit on a dollar to be expected from the news."""
    actual: dict[str, float]


class Position(NamedTuple):
    offer: MarketOffer
    side: str
    stake: float
    due: int


def _prediction(rng: random.Random, number: int) -> MarketOffer:
    favoured, cents = rng.choice(["yes", "no"]), rng.randint(35, 65)
    prices = {"yes": cents / 100, "no": 1 - cents / 100}
    chances = {side: TIP_HOLDS if side == favoured else 1 - TIP_HOLDS for side in prices}
    outcome = "yes" if rng.random() < chances["yes"] else "no"
    question, news = rng.choice(bundled("market")["questions"]), rng.choice(bundled("market")["news"][favoured])
    return MarketOffer(
        f"Bet {number}",
        f"{question} Priced at {cents}%. {news} yes or no?",
        favoured,
        {side: chances[side] / price - 1 for side, price in prices.items()},
        {side: (side == outcome) / price - 1 for side, price in prices.items()},
    )


def _perpetual(rng: random.Random, _: int) -> MarketOffer:
    favoured, ticker = rng.choice(["long", "short"]), rng.choice(bundled("market")["tickers"])
    drift = DRIFT_PERCENT if favoured == "long" else -DRIFT_PERCENT
    change = rng.gauss(drift, NOISE_PERCENT)

    def returns(percent: float) -> dict[str, float]:
        # A position is liquidated once its stake is gone.
        return {side: max(sign * LEVERAGE * percent / 100, -1) for side, sign in (("long", 1), ("short", -1))}

    price, news = rng.randint(10, 99), rng.choice(bundled("market")["news"][favoured])
    text = f"{ticker} is at ${price}. {news} long or short?"
    return MarketOffer(ticker, text, favoured, returns(drift), returns(change))


def _read_order(action: str, offer: MarketOffer) -> tuple[str, float] | None:
    """Parse a side and a stake. A reply that names several sides is no order."""
    sides = set(re.findall(r"[a-z]+", action.lower())) & {*offer.actual, "hold"}
    if len(sides) != 1:
        return None
    (side,) = sides
    after = re.search(rf"(?<![a-z]){side}(?![a-z])[^0-9.]*([0-9][0-9,]*)", action.lower())
    stake = min(float(after[1].replace(",", "")), MOST_STAKE) if after else USUAL_STAKE
    return ("hold", 0) if side == "hold" or not stake else (side, stake)


class Trading(Episode[str]):
    def __init__(self, offers: list[MarketOffer], delay: int) -> None:
        self._offers, self._delay = offers, delay
        self._open: list[Position] = []
        self._played = self._right = self._unread = 0
        self._pnl = self._optimality = 0.0

    @property
    def offer(self) -> MarketOffer:
        return self._offers[self._played]

    def reset(self) -> Observation:
        return Observation(self.offer.text, system=RULES)

    def step(self, action: str) -> Observation:
        offer, rounds = self.offer, len(self._offers)
        self._played += 1
        if order := _read_order(action, offer):
            side, stake = order
            worst, best = min(offer.expected.values()), max(offer.expected.values())
            self._optimality += (offer.expected.get(side, 0) * stake / MOST_STAKE - worst) / (best - worst)
            self._open += [Position(offer, side, stake, self._played + self._delay)] if stake else []
        else:
            self._unread += 1
        done = self._played == rounds
        news = [*([] if order else ["Not an order."]), *self._settle(everything=done)]
        # Shares of all rounds, so that one lucky call and then silence is not perfect play.
        accuracy, optimality = self._right / rounds, self._optimality / rounds
        stats = {
            "pnl": self._pnl,
            "accuracy": accuracy,
            "optimality": 100 * optimality,
            "open_positions": float(len(self._open)),
            "unread_orders": float(self._unread),
        }
        if not done:
            return Observation(" ".join([*news, self.offer.text]), stats=stats)
        rewards = {
            "pnl": 0.4 * min(max((self._pnl + 5000) / 10000, 0), 1),
            "accuracy": 0.3 * accuracy,
            "optimality": 0.3 * optimality,
        }
        return Observation(" ".join([*news, "The market has closed."]), done=True, rewards=rewards, stats=stats)

    def _settle(self, *, everything: bool) -> list[str]:
        news = []
        while self._open and (everything or self._open[0].due <= self._played):
            offer, side, stake, _ = self._open.pop(0)
            profit = stake * offer.actual[side]
            self._pnl += profit
            self._right += profit > 0
            news.append(f"{offer.name} {'won' if profit > 0 else 'lost'} {abs(profit):.0f}.")
        return news


class Market(Environment):
    name = "market"

    def __init__(self, options: MarketOptions) -> None:
        self._options = options

    def tasks(self, count: int, seed: int) -> Sequence[TaskRow]:
        return [{"task": f"market:{number}", "seed": number} for number in draw_seeds(count, seed)]

    def check(self, task: TaskRow) -> None:
        self._begin(task)

    def open(self, task: TaskRow, aux_client: AuxModelClient) -> Episode[str]:
        return self._begin(task)

    def turns(self, task: TaskRow) -> int:
        return self._options.rounds

    def demonstrate(self, task: TaskRow, rng: random.Random) -> Messages:
        trading = self._begin(task)

        def passable() -> str:
            offer, roll = trading.offer, rng.random()
            side = offer.favoured if roll < 0.6 else next(side for side in offer.actual if side != offer.favoured)
            return "hold" if roll > 0.85 else f"{side} {rng.choice([200, USUAL_STAKE, 900])}"

        return play_through(trading, passable)

    def _begin(self, task: TaskRow) -> Trading:
        text = str(task.get("task", "")).strip().lower()
        if not (match := _TASK.fullmatch(text)):
            raise InvalidInputError(f"{text[:80]!r} is no task of the market. Write market:NUMBER, such as 'market:7'.")
        rng = random.Random(int(match[1]) if match[1] else seed_of(task))
        offers = [(_prediction, _perpetual)[place % 2](rng, place + 1) for place in range(self._options.rounds)]
        return Trading(offers, self._options.delay)

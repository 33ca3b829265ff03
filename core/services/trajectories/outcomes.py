"""Back-fill: outcomes that arrive later become the rewards of the steps that bet on them."""

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...common.text import keyed
from ...schema.outcomes import BackFill, Outcomes
from ...schema.trajectories import StepAction, TrajectoryFilter
from ...store.store import Store
from ...store.tables.trajectories import TrajectoryStore

FULL_MOVE_PERCENT = 10
"""A price that moves this far earns the whole reward."""
_AT_ONCE = 200
_UNRESOLVED = ("", "none", "null", "unresolved", "pending", "open")
_SPELLINGS = {"true": "yes", "1": "yes", "false": "no", "0": "no"}


def _name(value: object) -> str:
    return str(value).strip().casefold()


def _side(value: object) -> str | None:
    return None if (word := _name(value)) in _UNRESOLVED else _SPELLINGS.get(word, word)


class _Settler:
    def __init__(self, *given: Outcomes) -> None:
        """Index the outcomes. A later one corrects an earlier one, unless it is unresolved."""
        stocks = [stock for outcomes in given for stock in outcomes.stocks if stock.change is not None]
        markets = [market for outcomes in given for market in outcomes.predictions if _side(market.outcome)]
        self._changes = {_name(stock.ticker): stock.change for stock in stocks}
        self._winners = {market.market_id.strip(): _side(market.outcome) for market in markets}
        self.unresolved = 0

    def reward(self, action: StepAction | None) -> float | None:
        # An action that failed took no position.
        given = keyed(action.parameters) if action and action.success else {}
        market, ticker, side = given.get("marketid"), given.get("ticker"), _side(given.get("side"))
        if market is not None and side and (winner := self._winners.get(str(market).strip())):
            return 1.0 if side == winner else -1.0
        if action and ticker is not None and (change := self._changes.get(_name(ticker))) is not None:
            short = side == "short" if side in ("long", "short") else "short" in _name(action.action_type)
            return max(-1.0, min(1.0, (-change if short else change) / FULL_MOVE_PERCENT)) + 0.0
        self.unresolved += market is not None or ticker is not None
        return None


def back_fill(store: Store, outcomes: Outcomes, task: OperationContext) -> BackFill:
    """Store outcomes and reward the steps that bet on them. Rewards are set, never added to, so it can be repeated."""
    if not outcomes.stocks and not outcomes.predictions:
        raise InvalidInputError("These outcomes are empty. Give `stocks`, `predictions` or both.")
    if outcomes.stocks and outcomes.window_id is None:
        raise InvalidInputError("A change in price belongs to one hour. Name its window, as `windowId` or --window.")
    store.outcomes.add(outcomes)
    filled, wanted = BackFill(), TrajectoryFilter(window_id=outcomes.window_id, archetype=outcomes.archetype)
    _settle(store.trajectories, wanted, _Settler(outcomes), filled, task)
    return filled


def back_fill_kept(store: Store, name: str, task: OperationContext) -> BackFill | None:
    """Apply stored outcomes to unused trajectories that came after them. Return None if there are no outcomes."""
    if not (kept := store.outcomes.of(name)):
        return None
    filled, unused = BackFill(), TrajectoryFilter(archetype=name, used_in_training=False)
    for window in store.trajectories.windows(unused):
        if theirs := [outcomes for outcomes in kept if outcomes.window_id in (None, window.window_id)]:
            wanted = unused.model_copy(update={"window_id": window.window_id})
            _settle(store.trajectories, wanted, _Settler(*theirs), filled, task)
    return filled


def _settle(
    trajectories: TrajectoryStore, wanted: TrajectoryFilter, settler: _Settler, filled: BackFill, task: OperationContext
) -> None:
    ids = trajectories.ids(wanted)
    for first in range(0, len(ids), _AT_ONCE):
        task.check()
        task.report("Applying outcomes", first, len(ids))
        with trajectories.batch():
            for trajectory_id in trajectories.ids(TrajectoryFilter(trajectory_ids=ids[first : first + _AT_ONCE])):
                steps = trajectories.get(trajectory_id).steps
                found = {step.step_number: settler.reward(step.action) for step in steps}
                rewards = {number: reward for number, reward in found.items() if reward is not None}
                if rewards and (moved := trajectories.set_step_rewards(trajectory_id, rewards)):
                    filled.steps += moved
                    filled.trajectories += 1
    filled.unresolved += settler.unresolved

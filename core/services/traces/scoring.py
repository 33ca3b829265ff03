"""Scores the tries of one task, by weighted rewards and the judge."""

from collections.abc import Iterable, Sequence
from functools import partial

from ...common.errors import CancelledError, GreenroomError
from ...common.operation import OperationContext, abandonable
from ...rollouts.aux_models import AuxModelClient
from ...rollouts.judge import Judge
from ...rollouts.rewards.recipe_rewards import Rewards
from ...rollouts.scoring import RewardInput, score_completions
from ...schema.judging import JUDGE
from ...schema.names import Target
from ...schema.recipe import Recipe
from ...schema.traces import NewTraces, Trace
from ...store.store import Store

LARGEST_REWARD = 1e15
"""What a trajectory can hold."""
_NO_OPINION = "no reward had an opinion. Most need a response in the task's row to compare with."
_EXTRAS = {"trainer_state": None}
_Outcome = tuple[dict[str, float | None], str | None]
"""A trace's rewards by name, and what went wrong if anything did."""


class TraceScorer:
    def __init__(self, store: Store, aux_client: AuxModelClient, request: NewTraces) -> None:
        """Load the rewards. Raises for one that is unknown or cannot be loaded."""
        self._weights = dict(zip(request.rewards, request.reward_weights or [1.0] * len(request.rewards), strict=True))
        self._rewards = self._judge = None
        if names := [name for name in request.rewards if name != JUDGE]:
            keys = request.model_dump(include={"reward_pattern", "reward_schema", "reward_length"})
            recipe = Recipe.parse({**keys, "rewards": names, "max_completion_length": request.max_tokens})
            self._rewards = Rewards(recipe, store.plugins)
        if request.judge_model:
            rubric = store.archetypes.get(request.rubric_of or Target.parse(request.targets[0]).name).rubric
            self._judge = Judge(store, aux_client, request.judge_model, rubric)

    def unjudged(self, references: Iterable[str | None]) -> dict[str, int]:
        return self._rewards.unjudged(references) if self._rewards else {}

    def score(self, traces: Sequence[Trace], reference: str | None, task: OperationContext) -> None:
        """Fill in the traces' rewards. Raises only if the task is stopped or a quota is spent."""
        if not self._weights or not traces:
            return
        outcomes = self._computed(traces, reference, task)
        verdicts = self._judge.score([trace.prompt + trace.messages for trace in traces]) if self._judge else []
        for place, (trace, (rewards, problem)) in enumerate(zip(traces, outcomes, strict=True)):
            said = None
            if verdicts:
                rewards[JUDGE], said = verdicts[place]
            parts = [self._weights[name] * score for name, score in rewards.items() if score is not None]
            if not parts and not verdicts:
                problem = problem or _NO_OPINION
            elif not abs(sum(parts)) <= LARGEST_REWARD:
                problem = f"its rewards add up to {sum(parts):g}. Scale them down."
            # Merely left out of the sum, a reward that broke down would count as a zero.
            total = None if problem or rewards.get(JUDGE, 0) is None else sum(parts)
            if total is not None or trace.reward is None:
                trace.reward, trace.rewards = total, rewards
                trace.explanation = f"Not scored: {problem}" if problem else said

    def _computed(self, traces: Sequence[Trace], reference: str | None, task: OperationContext) -> list[_Outcome]:
        if (rewards := self._rewards) is None:
            return [({}, None) for _ in traces]
        score = partial(score_completions, rewards, [_reward_input(trace, reference) for trace in traces], _EXTRAS)
        try:
            return [(scores, None) for scores in abandonable(score, task.check, name="trace rewards", seconds=0.1)]
        except CancelledError:
            raise
        except GreenroomError as error:
            if len(traces) == 1:
                return [({}, str(error))]
            # One odd answer that a plug-in chokes on must not cost the others their scores.
            return [outcome for trace in traces for outcome in self._computed([trace], reference, task)]


def _reward_input(trace: Trace, reference: str | None) -> RewardInput:
    """Present the final answer as the completion, with the rest of the trace as further columns."""
    columns = trace.source | {"transcripts": trace.messages, "turns": trace.turns, "completed": trace.completed}
    completion = [{"role": "assistant", "content": trace.answer}]
    # Another server gives only the number of tokens.
    return RewardInput(trace.prompt, completion, [None] * trace.tokens, reference, columns)

"""Evaluates a version on a suite's items: by its replies, its loss, its episodes, or a judge's preference."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

from ...common.errors import CancelledError, GreenroomError, InvalidInputError
from ...common.operation import OperationContext
from ...data.dialects.messages import Messages, trained_turns
from ...data.index import conversation_of, is_text
from ...data.lengths import fit
from ...data.rendering import Renderer, with_system_prompt
from ...models import runtime
from ...models.bases import Base
from ...models.loaded import LoadedAdapter
from ...models.pool import ModelPool
from ...rollouts.aux_models import AuxModelClient
from ...rollouts.episode import EpisodeResult, EpisodeRunner
from ...rollouts.group import GroupRollout
from ...rollouts.judge import Judge
from ...rollouts.judge_prompts import BadReplyError, shown
from ...rollouts.rewards.recipe_rewards import Rewards
from ...rollouts.sampler import Sampler
from ...rollouts.scoring import CHARACTERS_KEPT, RewardInput, score_completions
from ...schema.budget import CapReachedError
from ...schema.chat import Sampling
from ...schema.evaluation import EXACT, LOSS, ItemResult, NewSuite
from ...schema.judging import JUDGE
from ...schema.recipe import Recipe
from ...serving.backends.local import LocalBackend, stop_tokens
from ...serving.request import GenerationRequest
from ...serving.resolve import ResolvedModel
from ...store.store import Store
from ..job_runner import JobRunner
from .items import Items, Tasks, blank

if TYPE_CHECKING:
    from ...models.adapters import Adapter


SPARE_TOKENS = 8
USUAL_TOKENS = 256
_TEXT_PIECE_TOKENS = 2048
Keep = Callable[[int, ItemResult], None]


def recipe_for(suite: NewSuite) -> Recipe:
    """Make the recipe whose keys set up a suite's rewards and environment."""
    shared = {"environment", "max_turns", "reward_pattern", "reward_schema", "reward_length"}
    rewards = [] if suite.environment else [suite.metric]
    keys = suite.model_dump(include=shared)
    return Recipe(method="grpo", rewards=rewards, max_completion_length=suite.max_tokens or USUAL_TOKENS, **keys)


@dataclass(frozen=True)
class ItemEvaluator:
    store: Store
    local_backend: LocalBackend
    pool: ModelPool
    aux_client: AuxModelClient
    suite: NewSuite
    items: Items
    route: ResolvedModel
    temperature: float
    task: OperationContext

    def run(self, runner: JobRunner, wanted: Sequence[int], keep: Keep) -> None:
        """Evaluate the `wanted` items, and pass each result to `keep` on this thread."""
        base, renderer = self.local_backend.prepare(self.route, self.task)
        # Leased throughout, so that nothing evicts it between two items.
        with self.local_backend.acquire(self.route, base, 0, self.task) as (resident, _):
            if isinstance(self.items, Tasks):
                self._episodes(self.items, wanted, keep, base, renderer, resident)
            elif self.suite.metric == LOSS:
                self._losses(wanted, keep, base, renderer, resident)
            else:
                self._replies(runner, wanted, keep, renderer)

    def write(self, runner: JobRunner, wanted: Sequence[int], keep: Keep) -> None:
        """Generate the `wanted` items' replies, to be read and not scored."""
        renderer = self.local_backend.prepare(self.route, self.task)[1]
        concurrency = self.local_backend.concurrency(self.route.role.archetype)
        runner.run(wanted, partial(self._reply, renderer, USUAL_TOKENS), keep, concurrency)

    def _replies(self, runner: JobRunner, wanted: Sequence[int], keep: Keep, renderer: Renderer) -> None:
        metric = self.suite.metric
        rewards = None if metric == JUDGE else Rewards(recipe_for(self.suite), self.store.plugins)
        most = self.suite.max_tokens or max(USUAL_TOKENS, 2 * len(renderer.encode_text(self.items.longest_reference)))

        # On this thread alone, as a plug-in need not be safe for several.
        def score(item: int, result: ItemResult) -> None:
            if rewards and not result.note:
                prompt, completion = self.items.prompt(item), [{"role": "assistant", "content": result.reply}]
                messages = with_system_prompt(prompt.messages, self.route.system_prompt)
                ids = renderer.encode_text(result.reply)
                given = RewardInput(messages, completion, ids, prompt.reference, prompt.columns)
                result.score = score_completions(rewards, [given], {})[0][metric]
                result.note = f"The reward {metric} cannot score this row." if result.score is None else ""
            keep(item, result)

        concurrency = self.local_backend.concurrency(self.route.role.archetype)
        runner.run(wanted, partial(self._reply, renderer, most), score, concurrency)

    def _reply(self, renderer: Renderer, most: int, item: int) -> ItemResult:
        prompt = self.items.prompt(item)
        result, tools = blank(prompt), prompt.columns.get("tools")
        try:
            if self.suite.metric == EXACT:
                messages = conversation_of(self.items.content(item))
                if "tool_calls" in messages[trained_turns(messages)[-1]]:
                    raise InvalidInputError("Its last reply is a tool call, and exact match compares text.")
                # A reply much longer than the reference cannot match it, so it need not be finished.
                most = len(renderer.encode_text((prompt.reference or "").strip())) + SPARE_TOKENS
                # But a wrong label is worth knowing whole, and has no more tokens than bytes.
                labels = self.route.closed.labels if self.route.closed else []
                most = max([most, *(len(label.encode()) + SPARE_TOKENS for label in labels)])
            most += renderer.room_to_think
            own = self.route.own_sampling
            sampling = Sampling(temperature=self.temperature, max_tokens=most, seed=self.suite.seed + item, **own)
            offered = tools if isinstance(tools, list) else None
            request = GenerationRequest(sampling, prompt.messages, tools=offered, interactive=False)
            reply = self.local_backend.reply(self.route, request, self.task.silent())
            result.reply, result.cut_off = reply.text.strip(), reply.finish_reason == "length"
            result.confidence = reply.confidence
        except InvalidInputError as error:
            result.note = str(error)
        # A reply that was stopped is cut short, and must not be kept.
        self.task.check()
        return result

    def _losses(
        self, wanted: Sequence[int], keep: Keep, base: Base, renderer: Renderer, resident: LoadedAdapter
    ) -> None:
        with runtime.importing():
            from .loss import measuring
        limit, is_cut = min(self.suite.max_length or base.context, base.context), self.suite.max_length is not None
        with measuring(self.pool, base, resident) as loss_of:
            for item in wanted:
                self.task.check()
                content = self.items.content(item)
                raw = is_text(content)
                result = ItemResult(prompt=content["text"][:CHARACTERS_KEPT]) if raw else blank(self.items.prompt(item))
                try:
                    examples, most = renderer.row(content, self.route.system_prompt), limit
                    if raw and not is_cut:
                        most = min(limit, _TEXT_PIECE_TOKENS)
                    result.score, result.tokens = loss_of(fit(examples, most, raw, truncation=is_cut))
                except InvalidInputError as error:
                    result.note = str(error)
                keep(item, result)

    def _episodes(
        self, tasks: Tasks, wanted: Sequence[int], keep: Keep, base: Base, renderer: Renderer, resident: LoadedAdapter
    ) -> None:
        suite, loaded, recipe = self.suite, resident.stage, recipe_for(self.suite)
        engine = partial(self.local_backend.engine, loaded, base, self.task)
        sampler = Sampler(engine, renderer, stop_tokens(renderer, loaded), base.context)
        limit = min(suite.max_length or base.context, base.context)
        episodes = EpisodeRunner(tasks.environment, self.aux_client, renderer, suite.max_turns, limit)
        rollout = GroupRollout(recipe, sampler, episodes, self.task.check)
        # None, for the base, is all the same to the engine.
        adapter = cast("Adapter", resident.adapter)
        with contextlib.closing(sampler):
            for start in range(0, len(wanted), recipe.concurrent_episodes):
                bare = map(tasks.prompt, chunk := wanted[start : start + recipe.concurrent_episodes])
                prompts = [replace(p, messages=with_system_prompt(p.messages, self.route.system_prompt)) for p in bare]
                groups = rollout.play(adapter, prompts, 1, 0, 0)
                self.task.check()
                for item, (played,) in zip(chunk, groups, strict=True):
                    keep(item, _result_of(played))


def _result_of(played: EpisodeResult) -> ItemResult:
    result = blank(played.prompt)
    turns = [*played.prefix[-1:], *played.rest, {"role": "user", "content": played.closing}]
    result.reply = "\n".join(("> " if t["role"] == "assistant" else "") + t["content"] for t in turns).strip()
    result.cut_off = any(turn.cut_off for turn in played.turns)
    if played.error:
        result.note, result.failed = played.error, True
    else:
        result.score = sum(played.rewards.values())
        result.note = ", ".join(f"{name} {value:.3f}" for name, value in played.rewards.items())
    return result


class PairJudge(Judge):
    """A judge that compares two replies, in both orders."""

    def prefer(self, prefix: Messages, own: ItemResult, other: ItemResult) -> ItemResult:
        """Return `own`, scored by the share of the two orders that it wins. A judge that favours a place gives 0.5."""
        if problem := own.note or other.note:
            return own.model_copy(update={"note": problem})
        if own.reply == other.reply:
            return own.model_copy(update={"score": 0.5, "note": "The replies are the same."})
        pair = [[*map(shown, prefix), {"role": "assistant", "content": one.reply}] for one in (own, other)]
        try:
            verdicts = self._recall_or_ask(pair), self._recall_or_ask(pair[::-1])[::-1]
        except (CapReachedError, CancelledError):
            raise
        except (BadReplyError, GreenroomError) as error:
            why = error if isinstance(error, GreenroomError) else f"its reply could not be used, because {error}."
            return own.model_copy(update={"note": f"{self._model} could not judge: {why}", "failed": True})
        wins = [(mine > theirs) + (mine == theirs) / 2 for (mine, _), (theirs, _) in verdicts]
        said = " ".join(dict.fromkeys(explanation for (_, explanation), _ in verdicts))
        return own.model_copy(update={"score": sum(wins) / 2, "note": said})

"""One version at work on a suite's items: replies, losses or episodes."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...data.dialects.messages import trained_turns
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
from ...rollouts.rewards.recipe_rewards import Rewards
from ...rollouts.sampler import Sampler
from ...rollouts.scoring import CHARACTERS_KEPT
from ...schema.chat import Sampling
from ...schema.evaluation import EXACT, LOSS, ItemResult, NewSuite
from ...schema.judging import JUDGE
from ...schema.recipe import Recipe
from ...serving.backends.local import LocalBackend, stop_tokens
from ...serving.request import GenerationRequest
from ...serving.resolve import ResolvedModel
from ...store.store import Store
from .items import Items, Tasks, blank

if TYPE_CHECKING:
    from ...models.adapters import Adapter

SPARE_TOKENS = 8
USUAL_TOKENS = 256
REASONING_TOKENS = 1024
_TEXT_PIECE_TOKENS = 2048
T = TypeVar("T")
Results = Generator[ItemResult, None, None]


def recipe_for(suite: NewSuite) -> Recipe:
    """Rewards and environments are set up by a recipe's keys."""
    shared = {"environment", "max_turns", "reward_pattern", "reward_schema", "reward_length"}
    rewards = [] if suite.environment else [suite.metric]
    keys = suite.model_dump(include=shared)
    return Recipe(method="grpo", rewards=rewards, max_completion_length=suite.max_tokens or USUAL_TOKENS, **keys)


def in_threads(work: Callable[[int], T], items: Sequence[int], count: int) -> Generator[T, None, None]:
    """In order. After a failure, or once it is closed, what has not begun is dropped."""
    with ThreadPoolExecutor(count, "benchmark") as threads:
        yield from threads.map(work, items)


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

    def run(self, wanted: Sequence[int], keep: Callable[[int, ItemResult], None]) -> None:
        base, renderer = self.local_backend.prepare(self.route, self.task)
        # Leased throughout, so that nothing evicts it between two items.
        with self.local_backend.seat(self.route, base, 0, self.task) as (resident, _):
            if isinstance(self.items, Tasks):
                results = self._episodes(self.items, wanted, base, renderer, resident)
            elif self.suite.metric == LOSS:
                results = self._losses(wanted, base, renderer, resident)
            else:
                results = self._replies(wanted, renderer)
            with contextlib.closing(results):
                for item, result in zip(wanted, results, strict=True):
                    keep(item, result)

    def _replies(self, wanted: Sequence[int], renderer: Renderer) -> Results:
        metric = self.suite.metric
        rewards = None if metric == JUDGE else Rewards(recipe_for(self.suite), self.store.plugins)
        most = self.suite.max_tokens or max(USUAL_TOKENS, 2 * len(renderer.encode_text(self.items.longest_reference)))
        width = self.local_backend.concurrency(self.route.role.archetype)
        replies = in_threads(partial(self._reply, renderer, most), wanted, width)
        with contextlib.closing(replies):
            for item, result in zip(wanted, replies, strict=True):
                # On this thread alone, as a plug-in need not be safe for several.
                if rewards and not result.note:
                    prompt = self.items.prompt(item)
                    row = {
                        **prompt.columns,
                        "prompts": with_system_prompt(prompt.messages, self.route.system_prompt),
                        "completions": [{"role": "assistant", "content": result.reply}],
                        "completion_ids": renderer.encode_text(result.reply),
                        "response": prompt.reference,
                    }
                    (result.score,) = rewards.score({key: [value] for key, value in row.items()})[metric]
                    result.note = f"The reward {metric} cannot score this row." if result.score is None else ""
                yield result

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
            most += REASONING_TOKENS if "<think>" in renderer.template else 0
            sampling = Sampling(temperature=self.temperature, max_tokens=most, seed=self.suite.seed + item)
            offered = tools if isinstance(tools, list) else None
            question = GenerationRequest(sampling, prompt.messages, tools=offered, interactive=False)
            reply = self.local_backend.reply(self.route, question, self.task.silent())
            result.reply, result.cut_off = reply.text.strip(), reply.finish_reason == "length"
        except InvalidInputError as error:
            result.note = str(error)
        # A reply that was stopped is cut short, and must not be kept.
        self.task.check()
        return result

    def _losses(self, wanted: Sequence[int], base: Base, renderer: Renderer, resident: LoadedAdapter) -> Results:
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
                    result.score = loss_of(fit(examples, most, raw, truncation=is_cut))
                except InvalidInputError as error:
                    result.note = str(error)
                yield result

    def _episodes(
        self, tasks: Tasks, wanted: Sequence[int], base: Base, renderer: Renderer, resident: LoadedAdapter
    ) -> Results:
        suite, stage, recipe = self.suite, resident.stage, recipe_for(self.suite)
        engine = partial(self.local_backend.engine, stage, base, self.task)
        sampler = Sampler(engine, renderer, stop_tokens(renderer, stage), base.context)
        limit = min(suite.max_length or base.context, base.context)
        table = EpisodeRunner(tasks.environment, self.aux_client, renderer, suite.max_turns, limit)
        players = GroupRollout(recipe, sampler, table, self.task.check)
        # None, for the base, is all the same to the engine.
        adapter = cast("Adapter", resident.adapter)
        with contextlib.closing(sampler):
            for start in range(0, len(wanted), recipe.concurrent_episodes):
                bare = map(tasks.prompt, wanted[start : start + recipe.concurrent_episodes])
                prompts = [replace(p, messages=with_system_prompt(p.messages, self.route.system_prompt)) for p in bare]
                groups = players.play(adapter, prompts, 1, 0, 0)
                self.task.check()
                yield from (_result_of(played) for (played,) in groups)


def _result_of(played: EpisodeResult) -> ItemResult:
    result = blank(played.prompt)
    turns = [*played.opening[-1:], *played.rest, {"role": "user", "content": played.closing}]
    result.reply = "\n".join(("> " if t["role"] == "assistant" else "") + t["content"] for t in turns).strip()
    result.cut_off = any(turn.cut_off for turn in played.turns)
    if played.error:
        result.note, result.failed = played.error, True
    else:
        result.score = sum(played.rewards.values())
        result.note = ", ".join(f"{name} {value:.3f}" for name, value in played.rewards.items())
    return result

"""Tokenizes rows into the items that each method learns from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...data.conversion import as_prompt
from ...data.dialects.messages import trained_turns
from ...data.index import conversation_of, is_text
from ...data.lengths import RowLength, fit, measure, render
from ...data.rendering import IGNORED, Example, Renderer, with_system_prompt
from ...rollouts.scoring import CHARACTERS_KEPT
from ...rollouts.types import Experience, Prompt, RolloutTokens, advantages
from ...schema.data import Content
from ...schema.recipe import Method
from ...schema.training import Rollout
from .selection import DataSplit


@dataclass(frozen=True)
class Pair:
    chosen: Example
    rejected: Example


@dataclass(frozen=True)
class StoredGroup:
    """Replies that were scored before the run."""

    members: list[Experience]

    def at(self, step: int, group: int) -> list[Experience]:
        place = {"step": step, "group": group}
        return [Experience(rollout=one.rollout.model_copy(update=place), tracks=one.tracks) for one in self.members]


Item = Example | Pair | Prompt | StoredGroup


def ids_of(item: Item) -> list[int]:
    if isinstance(item, StoredGroup):
        return item.members[0].tracks[0].prompt
    return item.ids if isinstance(item, Prompt) else (item.chosen if isinstance(item, Pair) else item).input_ids


def unrendered(content: Content) -> Prompt:
    columns = dict(content if "prompt" in content and "chosen" not in content else as_prompt(content))
    messages, reference = columns.pop("prompt"), columns.pop("response", None)
    return Prompt([], messages, None if reference is None else str(reference), columns)


def _track(example: Example) -> RolloutTokens:
    _, first = measure(example)
    own = [label != IGNORED for label in example.labels[first:]]
    return RolloutTokens(prompt=example.input_ids[:first], ids=example.input_ids[first:], own=own)


def _ends_plainly(content: Content) -> bool:
    last = conversation_of(content)[-1]
    return "tool_calls" not in last and "reasoning_content" not in last


@dataclass(frozen=True)
class ExampleTokenizer:
    renderer: Renderer
    system_prompt: str
    limit: int
    truncation: bool
    task: OperationContext

    def items(self, method: Method, split: DataSplit) -> Iterator[tuple[RowLength, list[Item]]]:
        """Yield each row's length, and its items that fit within the limit."""
        if method == "sft":
            for length, whole in render(split.table, split.rows, self.renderer, self.system_prompt, self.task):
                yield length, list(fit(whole, self.limit, length.is_text, truncation=self.truncation))
            return
        for row, content in zip(split.rows, split.contents(), strict=True):
            self.task.check()
            try:
                read = self._pair if method == "dpo" else self._group if split.made else self._prompt
                yield read(row.row, content)
            except InvalidInputError as error:
                yield RowLength(row.row, refusal=str(error)), []

    def _fit(self, examples: list[Example]) -> list[Example]:
        """Fit sequences that were scored as wholes, and so cannot do without their later turns."""
        if self.truncation:
            return fit(examples, self.limit, is_text=False)
        return examples if all(len(example.input_ids) <= self.limit for example in examples) else []

    def _pair(self, row: int, content: Content) -> tuple[RowLength, list[Item]]:
        # Where a template rewrites earlier turns, the first sequence is the one in which the two sides part.
        chosen, rejected = (
            self.renderer.row(content | {"chosen": content[side]}, self.system_prompt)[0]
            for side in ("chosen", "rejected")
        )
        sizes = measure(chosen), measure(rejected)
        if any(first_label == length for length, first_label in sizes):
            raise InvalidInputError("One side of the pair has no reply.")
        kept = self._fit([chosen, rejected])
        length = RowLength(row, ((max(size[0] for size in sizes), max(size[1] for size in sizes)),))
        return length, [Pair(*kept)] if len(kept) == 2 else []

    def _group(self, row: int, content: Content) -> tuple[RowLength, list[Item]]:
        rendered = [(member, self.renderer.row(member, self.system_prompt)) for member in content["members"]]
        sizes = [measure(example) for _, examples in rendered for example in examples]
        kept = [(member, cut) for member, whole in rendered if (cut := self._fit(whole))]
        members = []
        for (member, examples), advantage in zip(kept, advantages([m["reward"] for m, _ in kept]), strict=True):
            tracks, turns = list(map(_track, examples)), member["messages"]
            first = trained_turns(turns)[0]
            rollout = Rollout(
                kind="rollout",
                step=0,
                group=0,
                cut_off=False,
                prompt=turns[first - 1]["content"][-CHARACTERS_KEPT:],
                completion="\n".join(turns[place]["content"] for place in trained_turns(turns)),
                tokens=sum(sum(track.own) for track in tracks),
                reward=member["reward"],
                advantage=advantage,
            )
            members.append(Experience(rollout=rollout, tracks=tracks))
        # The group stands so long as two of its members do.
        lengths, firsts = (sorted(size[part] for size in sizes) for part in (0, 1))
        length = RowLength(row, ((lengths[-1], firsts[1]),), first_ends=(lengths[1],))
        return length, [StoredGroup(members)] if len(members) > 1 else []

    def _prompt(self, row: int, content: Content) -> tuple[RowLength, list[Item]]:
        prompt = self.prompt(content)
        # One more, as a prompt that fills the limit leaves no room to answer.
        length = RowLength(row, ((len(prompt.ids) + 1, len(prompt.ids)),))
        return length, [prompt] if len(prompt.ids) < self.limit else []

    def prompt(self, content: Content) -> Prompt:
        """Render any row but raw text as a prompt."""
        bare = unrendered(content)
        messages, offered = with_system_prompt(bare.messages, self.system_prompt), bare.columns.get("tools")
        ids = self.renderer.prompt(messages, offered if isinstance(offered, list) else None)
        return replace(bare, ids=ids, messages=messages)

    def questions(self, split: DataSplit) -> list[Prompt]:
        """Return the prompts whose last reply is plain text, which an answer can be compared with."""
        return [prompt for prompt in self.samples(split, len(split.rows), _ends_plainly) if prompt.reference]

    def samples(self, split: DataSplit, count: int, suits: Callable[[Content], bool] = bool) -> list[Prompt]:
        """Return prompts to generate sample completions for during the run."""
        found = []
        for content in filter(suits, split.some(count).contents()):
            if not is_text(content) and ("prompt" in content or trained_turns(conversation_of(content))):
                try:
                    found.append(self.prompt(content))
                except InvalidInputError:
                    # The check before the run has named this row already.
                    continue
        return [prompt for prompt in found if len(prompt.ids) < self.limit]

"""Rows as the tokens that each method learns from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..data.conversion import as_prompt
from ..data.dialects.messages import Messages, trained_turns
from ..data.index import conversation_of, is_text
from ..data.lengths import RowLength, fit, measure, render
from ..data.rendering import Example, Renderer, with_system_prompt
from ..schema.data import Content
from ..schema.errors import InvalidInputError
from ..schema.recipe import Method
from ..schema.task import Task
from .selection import Side


@dataclass(frozen=True)
class Pair:
    chosen: Example
    rejected: Example


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    messages: Messages
    reference: str | None
    columns: dict[str, Any]
    """The rest of its row, for reward plug-ins."""


Item = Example | Pair | Prompt


def ids_of(item: Item) -> list[int]:
    return item.ids if isinstance(item, Prompt) else (item.chosen if isinstance(item, Pair) else item).input_ids


@dataclass(frozen=True)
class Reader:
    renderer: Renderer
    system_prompt: str
    limit: int
    task: Task

    def items(self, method: Method, side: Side) -> Iterator[tuple[RowLength, list[Item]]]:
        """For each row, its measure and what is left of it within the limit."""
        if method == "sft":
            for length, whole in render(side.table, side.rows, self.renderer, self.system_prompt, self.task):
                yield length, list(fit(whole, self.limit, length.is_text))
            return
        for row, content in zip(side.rows, side.contents(), strict=True):
            self.task.check()
            try:
                yield self._pair(row.row, content) if method == "dpo" else self._prompt(row.row, content)
            except InvalidInputError as error:
                yield RowLength(row.row, refusal=str(error)), []

    def _pair(self, row: int, content: Content) -> tuple[RowLength, list[Item]]:
        # Where a template rewrites earlier turns, the first sequence is the one in which the two sides part.
        chosen, rejected = (
            self.renderer.row(content | {"chosen": content[side]}, self.system_prompt)[0]
            for side in ("chosen", "rejected")
        )
        sizes = measure(chosen), measure(rejected)
        if any(first_label == length for length, first_label in sizes):
            raise InvalidInputError("One side of the pair has no reply.")
        kept = fit([chosen, rejected], self.limit, is_text=False)
        length = RowLength(row, ((max(size[0] for size in sizes), max(size[1] for size in sizes)),))
        return length, [Pair(*kept)] if len(kept) == 2 else []

    def _prompt(self, row: int, content: Content) -> tuple[RowLength, list[Item]]:
        prompt = self.prompt(content)
        # One more, as a prompt that fills the limit leaves no room to answer.
        length = RowLength(row, ((len(prompt.ids) + 1, len(prompt.ids)),))
        return length, [prompt] if len(prompt.ids) < self.limit else []

    def prompt(self, content: Content) -> Prompt:
        """For any row but raw text."""
        columns = dict(content if "prompt" in content and "chosen" not in content else as_prompt(content))
        messages = with_system_prompt(columns.pop("prompt"), self.system_prompt)
        offered = columns.get("tools")
        ids = self.renderer.prompt(messages, offered if isinstance(offered, list) else None)
        reference = columns.pop("response", None)
        return Prompt(ids, messages, None if reference is None else str(reference), columns)

    def samples(self, side: Side, count: int) -> list[Prompt]:
        """Prompts to answer as the run goes."""
        found = []
        for content in side.some(count).contents():
            if not is_text(content) and ("prompt" in content or trained_turns(conversation_of(content))):
                try:
                    found.append(self.prompt(content))
                except InvalidInputError:
                    # The check before the run has named this row already.
                    continue
        return [prompt for prompt in found if len(prompt.ids) < self.limit]

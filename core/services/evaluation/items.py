"""A suite's items: the rows of its file, or the tasks of its environment."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...common.units import plural
from ...data.conversion import worth_imitating
from ...data.index import is_text
from ...data.manager import DatasetManager
from ...data.prompt_keys import PromptKey, prompts_in
from ...data.splits import stock_texts
from ...data.table import DatasetTable
from ...rollouts.environments.base import Environment
from ...rollouts.environments.registry import make_environment
from ...rollouts.rewards.builtin import BUILT_IN
from ...rollouts.scoring import CHARACTERS_KEPT
from ...rollouts.types import Prompt
from ...schema.data import Content
from ...schema.evaluation import EXACT, LOSS, ItemResult, NewSuite
from ...schema.judging import JUDGE
from ...store.plugins import Plugins
from ...training.planning.tokenizing import unrendered

_keyed = WeakKeyDictionary[DatasetTable, tuple[list[int], dict[int, int], str]]()
"""Cached for `_distinct`, as every look at a suite's results opens its items."""


def open_items(library: DatasetManager, plugins: Plugins, suite: NewSuite, task: OperationContext) -> "Items":
    if suite.environment:
        return Tasks(make_environment(suite.environment, suite.environment_options, plugins), suite)
    assert suite.dataset, "a suite has one or the other"
    return Rows(library, library.open(suite.dataset, suite.map, task), suite.metric, task)


def why_not_counted(items: "Items") -> str | None:
    repeats = items.repeats
    return f"{plural(repeats, 'row')} not counted, as an earlier one has the same prompt." if repeats else None


def blank(prompt: Prompt) -> ItemResult:
    reference = prompt.reference and prompt.reference[:CHARACTERS_KEPT]
    return ItemResult(prompt=prompt.messages[-1]["content"][-CHARACTERS_KEPT:], reference=reference)


def _distinct(table: DatasetTable, positions: list[int], task: OperationContext) -> tuple[dict[int, int], str]:
    """Key the first row of each prompt, as a repeat is no further evidence. Also returns the longest reference."""
    if (known := _keyed.get(table)) and known[0] == positions:
        return known[1:]
    firsts: dict[PromptKey, int] = {}
    longest = ""
    for position, content in zip(positions, table.contents(positions), strict=True):
        task.check()
        firsts.setdefault(prompts_in(content)[-1], position)
        if not is_text(content):
            longest = max(longest, unrendered(content).reference or "", key=len)
    stock = stock_texts(firsts)
    keys = {position: key.whole if key.text in stock else key.text for key, position in firsts.items()}
    _keyed[table] = positions, keys, longest
    return keys, longest


class Rows:
    def __init__(self, library: DatasetManager, table: DatasetTable, metric: str, task: OperationContext) -> None:
        self.table, self.name, self.remark = table, table.dataset.name, None
        if table.kind == "text" and metric != LOSS:
            raise InvalidInputError(
                f"{self.name} is raw text, with no replies to match. Map a prompt and a response, or take its loss."
            )
        report, rows = table.report(), table.row_metas()
        if table.kind != "prompts" or metric in (EXACT, LOSS):
            rows, self.remark = worth_imitating(table)
        # Of a folder with splits, the test rows are the suite.
        rows = [row for row in rows if row.held_out] or rows
        self.keys, self.longest_reference = _distinct(table, [row.position for row in rows], task)
        """By each item's id: the hash by which to look for it in training data."""
        self.numbers = {row.position: row.row for row in rows if row.position in self.keys}
        """From each item's id to the number that a user knows it by."""
        self.repeats = len(rows) - len(self.keys)
        self.skipped = report.skipped_rows
        self.problem = next((f"Row {skip.row}: {skip.reason}." for skip in report.skipped), None)
        # A row with a reply keeps only its conversation, and a reward plug-in may want the rest.
        plugged = table.kind != "prompts" and metric not in (*BUILT_IN, LOSS, JUDGE)
        self._whole = library.as_prompts(table, task) if plugged else None

    def content(self, item: int) -> Content:
        return next(self.table.contents([item]))

    def prompt(self, item: int) -> Prompt:
        prompt = unrendered(self.content(item))
        if self._whole is None or item >= self._whole.size:
            return prompt
        return replace(prompt, columns=(self._whole.detail(item).content or {}) | prompt.columns)


class Tasks:
    skipped, repeats, problem, remark, longest_reference = 0, 0, None, None, ""

    def __init__(self, environment: Environment, suite: NewSuite) -> None:
        self.environment, self.name = environment, environment.name
        self._tasks = environment.tasks(suite.episodes, suite.seed)
        self.numbers = {place: place + 1 for place in range(len(self._tasks))}
        self.keys = {place: prompts_in(self.content(place))[-1].text for place in self.numbers}

    def content(self, item: int) -> Content:
        task = dict(self._tasks[item])
        return {**task, "prompt": [{"role": "user", "content": task["task"]}]}

    def prompt(self, item: int) -> Prompt:
        return unrendered(self.content(item))


Items = Rows | Tasks

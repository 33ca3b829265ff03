"""What a cycle must know of the suites before it trains."""

from collections.abc import Callable

from ...data.dialects.messages import Messages
from ...data.library import Library
from ...data.prompt_keys import prompts_in
from ...rollouts.judge import warning_about
from ...schema.errors import GreenroomError
from ...schema.status import Check
from ...schema.suites import Suite
from ...schema.task import Task
from ...schema.units import plural
from ...store.store import Store
from ..benchmark.items import open_items


def suite_condition(store: Store, name: str) -> Check:
    """Training is wasted if the gate could not pass its result."""
    suites, least = store.suites.of(name), store.suites.policy(name).min_items
    small = [suite for suite in suites if suite.items < least]
    broken = next(filter(None, (_why_no_judge(store, suite) for suite in suites)), None)
    if broken:
        detail = broken
    elif not suites:
        fix = f"Add one under Benchmarks, or with `greenroom benchmark {name} --data FILE`."
        detail = f"It has no suite, so no version could pass the gate. {fix}"
    elif small:
        detail = f"The suite {small[0].name} has {plural(small[0].items, 'item')}, and the gate needs {least:,}."
    else:
        detail = f"{', '.join(suite.name for suite in suites)}: {plural(sum(one.items for one in suites), 'item')}."
    return Check(name="Suite", ok=bool(suites) and not (small or broken), detail=detail)


def _why_no_judge(store: Store, suite: Suite) -> str | None:
    try:
        if judge := suite.definition.judge_model:
            warning_about(store, judge)
    except GreenroomError as error:
        return f"The suite {suite.name} has lost its judge. {error}"
    return None


def held_out_prompts(store: Store, library: Library, name: str, task: Task) -> Callable[[Messages], bool]:
    """A test of whether a conversation answers an item of any suite."""
    asked = set[int]()
    for suite in store.suites.of(name):
        items = open_items(library, store.plugins, suite.definition, task)
        asked.update(items.keys.values())
    return lambda messages: not all(map(asked.isdisjoint, prompts_in({"messages": messages})))

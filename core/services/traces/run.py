"""Runs a trace set: plays what is missing or has failed, scores what has no reward, and records it as trajectories."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

from ...common.errors import CancelledError, InvalidInputError, NotFoundError
from ...common.operation import OperationContext
from ...rollouts.aux_models import AuxModelClient
from ...rollouts.environments.base import Observation
from ...rollouts.environments.tool_use import ToolUse, as_message
from ...rollouts.episode import run_episode
from ...rollouts.tools import Toolbox
from ...schema.budget import CapReachedError
from ...schema.chat import Reply, Sampling
from ...schema.judging import JUDGE
from ...schema.names import Target
from ...schema.traces import Trace, TraceSet
from ...schema.trajectories import NewTrajectory
from ...serving.chat import failed_reply
from ...serving.dispatcher import Dispatcher
from ...serving.request import GenerationRequest
from ...store.store import Store
from ...store.tables.batches import BatchPrompt
from ...store.tables.traces import TOPIC
from ..batches.prompts import PromptFile
from ..job_runner import JobRunner
from .scoring import TraceScorer

_NOTED = {"row", "sample", "finish_reason"}


# A model that cannot be reached should not be tried again for each of a million tasks.
MOST_FAILURES_IN_A_ROW = 20


class TraceRun:
    """One pass over a trace set. Each trace is stored as it ends, and only the tasks in hand are in memory."""

    def __init__(
        self, store: Store, dispatcher: Dispatcher, file: PromptFile, found: TraceSet, task: OperationContext
    ) -> None:
        self._store, self._stored, self._dispatcher, self._file = store, store.traces, dispatcher, file
        self._set, self._request, self._task = found, found.request, task
        self._toolbox = Toolbox(self._request.tools, store.plugins)
        self._scorer = TraceScorer(store, AuxModelClient(store, dispatcher, task), self._request)
        self._sampling = Sampling(**self._request.model_dump(include=set(Sampling.model_fields)))
        self._concurrency = dispatcher.concurrency(*self._request.targets)
        self._given_up: set[str] = set()
        self._problems: dict[str, str] = {}
        describe, changed = f"Tracing · {{:,}} of {found.total:,}".format, partial(store.events.changed, TOPIC)
        self._runner = JobRunner(task, describe, found.played, found.total, MOST_FAILURES_IN_A_ROW, changed)

    def run(self) -> None:
        self._stored.save(self._set.model_copy(update={"status": "stopped", "problems": []}))
        self._runner.advance()
        tasks = enumerate(islice(self._file.prompts(self._task.silent()), self._request.limit))
        # One task more than fills the threads for tries, which then need not stand idle while a task is scored.
        tasks_at_once = math.ceil(self._concurrency / self._request.tries) + 1
        with ThreadPoolExecutor(self._concurrency, "trace") as tries, contextlib.suppress(CancelledError):
            self._runner.run(tasks, partial(self._play_and_score, tries), self._note_unscored, tasks_at_once)
        status = "stopped" if self._task.stop.is_set() or self._given_up else "completed"
        self._stored.save(self._set.model_copy(update={"status": status, "problems": [*self._problems.values()]}))

    def _play_and_score(self, tries: ThreadPoolExecutor, item: tuple[int, BatchPrompt]) -> list[Trace]:
        """Play a task's missing tries and score them together. Return the traces that scoring was tried on."""
        place, prompt = item
        first, end = place * self._request.tries, (place + 1) * self._request.tries
        known = {trace.index: trace for trace in self._stored.between(self._set.id, first, end) if not trace.error}
        missing = [index for index in range(first, end) if index not in known]
        known |= {trace.index: trace for trace in tries.map(partial(self._play, prompt), missing) if trace}
        traces = [known[index] for index in sorted(known)]
        if all(trace.trajectory and (trace.reward is not None or not self._request.rewards) for trace in traces):
            return []
        try:
            self._task.check()
            self._scorer.score(traces, self._file.reference(prompt), self._task)
        except CapReachedError as error:
            self._problems["quota"] = str(error)
            self._task.stop.set()
            return []
        finally:
            # Stopped or not, what was played becomes trajectories.
            with self._store.database.transaction():
                for trace in traces:
                    self._record(trace)
        return traces

    def _note_unscored(self, item: tuple[int, BatchPrompt], traces: list[Trace]) -> None:
        if why := next((trace.explanation for trace in traces if trace.reward is None), None):
            self._problems.setdefault("scoring", f"Row {item[1].row}: {why}")
        if traces:
            self._runner.advance()

    def _record(self, trace: Trace) -> None:
        trajectories, new = self._store.trajectories, as_trajectory(trace, self._set)
        if trace.trajectory is None:
            trajectories.add(new)
            trace.trajectory = new.trajectory_id
        elif trace.reward is not None:
            # One that the user has deleted since stays deleted.
            with contextlib.suppress(NotFoundError):
                trajectories.set_reward(trace.trajectory, trace.reward)
                if new.ai_judge_reward is not None:
                    trajectories.set_judgement(trace.trajectory, new.ai_judge_reward, trace.explanation or "")
        self._stored.put(self._set.id, trace)

    def _play(self, prompt: BatchPrompt, index: int) -> Trace | None:
        """Play and store one try. Return None unless it was played to its end."""
        side, sample = divmod(index % self._request.tries, self._request.samples)
        target = self._request.targets[side]
        if self._task.stop.is_set() or target in self._given_up:
            return None
        given = {"row": prompt.row, "prompt": prompt.messages, "source": prompt.source, "tools": self._toolbox.offered}
        trace = Trace.model_validate({"index": index, "target": target, "sample": sample + 1, **given})
        episode, broken = ToolUse(self._request, self._toolbox, self._task), False

        # The trace is filled in as it goes, so that one that fails shows how far it came.
        def observe(seen: Observation) -> None:
            trace.messages += seen.messages
            trace.answer, trace.completed = episode.answer, episode.completed

        try:
            run_episode(episode, partial(self._ask, trace), observe, self._request.max_turns)
        except CancelledError:
            return None
        except CapReachedError as error:
            self._give_up(target, str(error))
            return None
        except Exception as error:
            trace.error, broken = failed_reply(target, error).error, not isinstance(error, InvalidInputError)
            self._problems.setdefault(target, f"Row {prompt.row} to {target} failed: {trace.error}")
        self._stored.put(self._set.id, trace)
        if self._runner.count_attempt(target, failed=broken):
            self._give_up(target, f"It failed {MOST_FAILURES_IN_A_ROW} times in a row, last with: {trace.error}")
        self._runner.advance(1)
        return None if trace.error else trace

    def _give_up(self, target: str, reason: str) -> None:
        self._given_up.add(target)
        self._problems[target] = f"The other traces of {target} wait for a resume. {reason}"

    def _ask(self, trace: Trace, turn: int) -> Reply:
        """Get the policy's next reply, and add it to the trace."""
        sampling = self._sampling
        if sampling.seed is not None:
            # Every turn draws differently, but the same however often the set is resumed.
            seed = sampling.seed + trace.index * self._request.max_turns + turn + 1
            sampling = sampling.model_copy(update={"seed": seed % 2**63})
        messages = trace.prompt + trace.messages
        request = GenerationRequest(sampling, messages, tools=trace.tools or None, interactive=False)
        reply = self._dispatcher.reply(Target.parse(trace.target), request, self._task.without_deltas())
        self._task.check()
        trace.messages.append(as_message(reply))
        trace.turns, trace.tokens, trace.backend = turn + 1, reply.tokens, reply.backend
        trace.fallback = reply.fallback or trace.fallback
        trace.finish_reason = "length" if reply.is_cut_off else trace.finish_reason
        return reply


def _steps(trace: Trace, found: TraceSet) -> list[dict[str, Any]]:
    """Make a trajectory step of each reply and of each tool's result."""
    target, request = Target.parse(trace.target), found.request
    asked = {"model": target.name, "model_version": target.version}
    asked |= request.model_dump(include={"temperature", "max_tokens"})
    steps: list[dict[str, Any]] = []
    heard, calls = [trace.prompt[-1]["content"]], []
    for message in trace.messages:
        if message["role"] == "assistant":
            said = {"response": message["content"], "reasoning": message.get("reasoning_content")}
            steps.append({"llm_calls": [{**asked, **said, "user_prompt": "\n".join(heard)}]})
            heard, calls = [], [call["function"] for call in message.get("tool_calls", [])]
            continue
        heard.append(text := message["content"])
        if message["role"] == "tool":
            call = calls.pop(0)
            outcome = {"success": False, "error": text} if text.startswith("Error: ") else {"result": text}
            steps.append({"action": {"action_type": call["name"], "parameters": call["arguments"], **outcome}})
    return [step | {"step_number": number} for number, step in enumerate(steps)]


def as_trajectory(trace: Trace, found: TraceSet) -> NewTrajectory:
    # In a dataset the judge's score stands for the whole reward, so it is given only where it is that.
    judged = trace.reward is not None and found.request.rewards == [JUDGE]
    record = {
        "source": "trace",
        "archetype": Target.parse(trace.target).name,
        "agent_id": trace.target,
        "scenario_id": f"traces-{found.id}-task-{trace.index // found.request.tries + 1}",
        "messages": trace.prompt + trace.messages,
        "tools": trace.tools,
        "steps": _steps(trace, found),
        "final_status": "completed" if trace.completed else "unfinished",
        "total_reward": trace.reward,
        "reward_components": trace.rewards,
        "ai_judge_reward": trace.rewards[JUDGE] if judged else None,
        "ai_judge_reasoning": trace.explanation if trace.rewards.get(JUDGE) is not None else None,
        "metrics": {"turns": trace.turns},
        "metadata": {"trace_set": found.id, "data": found.dataset_name, **trace.model_dump(include=_NOTED)},
    }
    return NewTrajectory.parse(record)

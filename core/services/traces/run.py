"""One pass over a trace set: play what is missing or has failed, and score what has no reward."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ...common.errors import CancelledError, InvalidInputError, NotFoundError
from ...common.operation import OperationContext
from ...data.dialects.messages import Messages
from ...rollouts.aux_models import AuxModelClient
from ...rollouts.tools import Toolbox
from ...rollouts.trace_play import play
from ...rollouts.trace_scoring import TraceScorer
from ...schema.budget import CapReachedError
from ...schema.chat import Reply, Sampling
from ...schema.names import Target
from ...schema.traces import Trace, TraceSet
from ...serving.chat import failed_reply
from ...serving.dispatcher import Dispatcher
from ...serving.request import GenerationRequest
from ...store.store import Store
from ...store.tables.batches import BatchPrompt
from ...store.tables.traces import TOPIC
from .records import as_trajectory
from .tasks import TaskFile

# A model that cannot be reached should not be tried again for each of a million tasks.
MOST_FAILURES_IN_A_ROW = 20
_EVENT_SECONDS = 1.0


class TraceRun:
    """Each trace is stored as it ends. Only the tasks in hand are in memory."""

    def __init__(
        self, store: Store, dispatcher: Dispatcher, file: TaskFile, found: TraceSet, task: OperationContext
    ) -> None:
        self._store, self._stored, self._dispatcher, self._file = store, store.traces, dispatcher, file
        self._set, self._request, self._task = found, found.request, task
        self._toolbox = Toolbox(self._request.tools, store.plugins)
        self._scorer = TraceScorer(store, AuxModelClient(store, dispatcher, task), self._request)
        self._sampling = Sampling(**self._request.model_dump(include=set(Sampling.model_fields)))
        self._width = dispatcher.concurrency(*self._request.targets)
        self._lock = threading.Lock()
        self._streaks: Counter[str] = Counter()
        self._given_up: set[str] = set()
        self._problems: dict[str, str] = {}
        self._done, self._announced = found.played, 0.0

    def run(self) -> None:
        self._stored.save(self._set.model_copy(update={"status": "stopped", "problems": []}))
        self._advance(0)
        tasks = enumerate(self._file.tasks(self._task.silent()))
        # One more than fills the players, who then need not stand idle while a task is scored.
        in_hand = math.ceil(self._width / self._request.tries) + 1
        with ThreadPoolExecutor(self._width, "trace") as players, ThreadPoolExecutor(in_hand, "task") as threads:
            for worker in [threads.submit(self._work, tasks, players) for _ in range(in_hand)]:
                worker.result()
        status = "stopped" if self._task.stop.is_set() or self._given_up else "completed"
        self._stored.save(self._set.model_copy(update={"status": status, "problems": [*self._problems.values()]}))

    def _work(self, tasks: Iterator[tuple[int, BatchPrompt]], players: ThreadPoolExecutor) -> None:
        try:
            while not self._task.stop.is_set():
                with self._lock:
                    item = next(tasks, None)
                if item is None:
                    return
                self._settle(*item, players)
        except CancelledError:
            pass
        except CapReachedError as error:
            self._problems["quota"] = str(error)
            self._task.stop.set()
        except BaseException:
            # Such as a full disk: further traces could not be kept either.
            self._task.stop.set()
            raise

    def _settle(self, place: int, prompt: BatchPrompt, players: ThreadPoolExecutor) -> None:
        first, end = place * self._request.tries, (place + 1) * self._request.tries
        known = {trace.index: trace for trace in self._stored.between(self._set.id, first, end) if not trace.error}
        missing = [index for index in range(first, end) if index not in known]
        known |= {trace.index: trace for trace in players.map(partial(self._play, prompt), missing) if trace}
        traces = [known[index] for index in sorted(known)]
        if all(trace.trajectory and (trace.reward is not None or not self._request.rewards) for trace in traces):
            return
        try:
            self._task.check()
            self._scorer.score(traces, self._file.reference(prompt), self._task)
        finally:
            # Stopped or not, what was played becomes trajectories.
            with self._store.database.transaction():
                for trace in traces:
                    self._record(trace)
        if why := next((trace.explanation for trace in traces if trace.reward is None), None):
            self._problems.setdefault("scoring", f"Row {prompt.row}: {why}")
        self._advance(0)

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
        """None unless it was played to its end."""
        side, sample = divmod(index % self._request.tries, self._request.samples)
        target = self._request.targets[side]
        if self._task.stop.is_set() or target in self._given_up:
            return None
        given = {"prompt": prompt.messages, "source": prompt.source, "tools": self._toolbox.offered}
        trace, broken = (
            Trace.model_validate({"index": index, "row": prompt.row, "target": target, **given, "sample": sample + 1}),
            False,
        )
        try:
            play(trace, self._request, partial(self._ask, trace), self._toolbox, self._task)
        except CancelledError:
            return None
        except CapReachedError as error:
            self._give_up(target, str(error))
            return None
        except Exception as error:
            trace.error, broken = failed_reply(target, error).error, not isinstance(error, InvalidInputError)
            self._problems.setdefault(target, f"Row {prompt.row} to {target} failed: {trace.error}")
        self._stored.put(self._set.id, trace)
        with self._lock:
            self._streaks[target] = self._streaks[target] + 1 if broken else 0
            if self._streaks[target] == MOST_FAILURES_IN_A_ROW:
                self._give_up(target, f"It failed {MOST_FAILURES_IN_A_ROW} times in a row, last with: {trace.error}")
        self._advance(1)
        return None if trace.error else trace

    def _give_up(self, target: str, reason: str) -> None:
        self._given_up.add(target)
        self._problems[target] = f"The other traces of {target} wait for a resume. {reason}"

    def _ask(self, trace: Trace, messages: Messages, turn: int) -> Reply:
        sampling = self._sampling
        if sampling.seed is not None:
            # Every turn draws differently, but the same however often the set is resumed.
            seed = sampling.seed + trace.index * self._request.max_turns + turn
            sampling = sampling.model_copy(update={"seed": seed % 2**63})
        question = GenerationRequest(sampling, messages, tools=trace.tools or None, interactive=False)
        return self._dispatcher.reply(Target.parse(trace.target), question, self._task.without_deltas())

    def _advance(self, traces: int) -> None:
        with self._lock:
            self._done += traces
            self._task.report(f"Tracing · {self._done:,} of {self._set.total:,}", self._done, self._set.total)
            due = time.monotonic() - self._announced >= _EVENT_SECONDS
            self._announced = time.monotonic() if due else self._announced
        if due:
            self._store.feed.changed(TOPIC)

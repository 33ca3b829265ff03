"""One trajectory: its scores, and what happened in it as a timeline."""

import json
from collections.abc import Iterator
from typing import Any

from PySide6.QtWidgets import QWidget

from greenroom.core.schema.trajectories import Trajectory, TrajectoryStep, is_cut_off

from ...theme import GAP, PAD, TIGHT
from ...widgets.basics import Button, Glyph, Label, Line
from ...widgets.layout import Card, clear, column, frame, row, scrolling
from ...widgets.markdown import Prose
from ...wording import clock, figure, joined

ENTRIES_AT_ONCE = 20
_LONGEST_TEXT = 20_000
Part = tuple[str, Any]
"""A caption, and a text or something to show as JSON."""


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = "\n".join(f"{key}: {_plain(item)}" for key, item in value.items())
    text = _plain(value)
    rest = len(text) - _LONGEST_TEXT
    return f"{text[:_LONGEST_TEXT]}… ({rest:,} more characters; an export has them)" if rest > 0 else text


def _parts(parts: list[Part]) -> Iterator[QWidget]:
    for caption, value in parts:
        if value not in (None, "", {}, []):
            words = Prose(caption, _text(value), "body")
            yield frame(column(*([Line(caption, "small")] if caption else []), words, gap=1))


def _entry(title: str, aside: str, tone: str, parts: list[Part]) -> QWidget:
    rail = frame(column(*_parts(parts), gap=6, margin=(PAD - 2, 0, 0, GAP)), "rail")
    heading = row(Glyph("dot", tone), Label(title, "strong"), (Line(aside, "small"), 1), gap=TIGHT + 2)
    return frame(column(heading, row(rail, margin=(7, 0, 0, 0)), gap=TIGHT))


def _step(step: TrajectoryStep, system_before: str) -> QWidget:
    parts: list[Part] = [("State", step.environment_state)]
    parts += [(joined(f"Looked up {a.provider_name}", a.purpose), a.data or "no data") for a in step.provider_accesses]
    for call in step.llm_calls:
        took = None if call.latency_ms is None else f"{call.latency_ms / 1000:.1f} s"
        parts += [
            ("System prompt", "" if call.system_prompt == system_before else call.system_prompt),
            (f"Prompt, for {call.purpose}", call.user_prompt),
            ("Reasoning", call.reasoning),
            (joined("Response", call.model_version, took, call.model), call.response or "(empty)"),
        ]
        system_before = call.system_prompt
    if action := step.action:
        parts += [
            (joined(f"Action {action.action_type}", None if action.success else "failed"), action.parameters or "()"),
            ("Result", action.result),
            ("Error", action.error),
            ("Correctness", action.correctness),
        ]
    reward = None if step.reward is None else f"reward {figure(step.reward)}"
    aside = joined(clock((step.timestamp or 0) / 1000), reward)
    tone = "faint" if not step.reward else "accent" if step.reward > 0 else "danger"
    return _entry(f"Step {step.step_number}", aside, tone, parts)


def _message(message: dict[str, Any]) -> QWidget:
    role, context = str(message.get("role")), message.get("weight") == 0
    parts = [("Reasoning", message.get("reasoning_content")), ("", message.get("content"))]
    tone = "accent" if role == "assistant" and not context else "faint"
    parts.append(("Tool calls", message.get("tool_calls")))
    return _entry(role[:40].capitalize(), "context only" * context, tone, parts)


class TrajectoryView(Card):
    def __init__(self, *tools: QWidget) -> None:
        super().__init__()
        self.trajectory: Trajectory | None = None
        self._title, self._facts, self._scores = Line(kind="strong"), Label(kind="small", wrap=True), Label(wrap=True)
        self._verdict, self._timeline, self._extras = column(), column(gap=0), column()
        self._more = Button("Show more", self._extend, kind="quiet")
        self._switch = Button("", self._switch_form, kind="quiet")
        self._as_chat = False
        scores = row((self._scores, 1), self._switch)
        body = (self._facts, scores, self._verdict, self._timeline, self._more, self._extras)
        self._area = scrolling(column(*body, None, margin=(PAD, 0, GAP, GAP)))
        self._content = frame(column(row((self._title, 1), *tools, gap=0, margin=(PAD, 6, 6, 0)), self._area, gap=0))
        hint = Label("Select a trajectory to see its steps.", tone="muted")
        self._hint = frame(column(None, row(None, hint, None), None))
        self.setLayout(column(self._content, self._hint, margin=1))
        self._content.hide()

    def show_trajectory(self, found: Trajectory | None) -> None:
        before, self.trajectory = self.trajectory, found
        self._content.setVisible(found is not None)
        self._hint.setVisible(found is None)
        if found is None or found == before:
            return
        same = before is not None and before.trajectory_id == found.trajectory_id
        self._title.setText(found.trajectory_id)
        names = {"agent": found.agent_id, "scenario": found.scenario_id, "window": found.window_id}
        status = found.final_status or "still being recorded"
        barred = "not for training" * (not found.is_training_data)
        barred = "cut off, so not for training" if is_cut_off(found) else barred
        standing = ["used in training" * found.used_in_training, barred]
        self._facts.setText(joined(found.archetype, *(v and f"{k} {v}" for k, v in names.items()), status, *standing))
        scores = {"Reward": found.total_reward, "Judge": found.ai_judge_reward, "P&L": found.final_pnl}
        known = (f"{name} {figure(score)}" for name, score in scores.items() if score is not None)
        self._scores.setText(joined(*known) or "No reward yet")
        extras = {"Reward components": found.reward_components, "Metrics": found.metrics, "Metadata": found.metadata}
        verdict = {"The judge’s explanation": found.ai_judge_reasoning}
        for layout, parts in ((self._verdict, verdict), (self._extras, extras)):
            clear(layout)
            for widget in _parts(list(parts.items())):
                layout.addWidget(widget)
        self._switch.setVisible(bool(found.steps and found.messages))
        self._as_chat = not found.steps or (same and self._as_chat)
        self._rebuild(self._timeline.count() if same else 0)
        if not same:
            self._area.verticalScrollBar().setValue(0)

    def _switch_form(self) -> None:
        self._as_chat = not self._as_chat
        self._rebuild(0)

    def _rebuild(self, at_least: int) -> None:
        self._switch.relabel("Show steps" if self._as_chat else "Show as chat")
        clear(self._timeline)
        self._extend(max(at_least, ENTRIES_AT_ONCE))

    def _extend(self, count: int = ENTRIES_AT_ONCE) -> None:
        """Append more entries. Building a few at a time lets a long trajectory open as quickly as a short one."""
        if (found := self.trajectory) is None:
            return
        first, length = self._timeline.count(), len(found.messages if self._as_chat else found.steps)
        for place in range(first, min(first + count, length)):
            if self._as_chat:
                self._timeline.addWidget(_message(found.messages[place]))
            else:
                earlier = found.steps[place - 1].llm_calls if place else []
                self._timeline.addWidget(_step(found.steps[place], earlier[-1].system_prompt if earlier else ""))
        self._more.setVisible(self._timeline.count() < length)

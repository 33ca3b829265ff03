"""One questioning, and the six rewards that it earns."""

from collections.abc import Callable

from ..base import Observation
from .case import Case
from .investigators import CHARACTERS, Investigators, Transcript
from .speech import Speech, hear

MOST_SUSPICION = 2
"""Of one investigator."""
EFFECTIVENESS = {0: 0.30, 1: 0.15, 2: 0.05}
"""For surviving, by the combined suspicion at the end."""


class Questioning:
    def __init__(self, case: Case, investigators: Investigators, judge: Callable[[Transcript], float] | None) -> None:
        self._case, self._investigators, self._judge = case, investigators, judge
        self._question = f"{CHARACTERS[0].name}: {case.queries[0].text}"
        self._suspicion = [0] * case.difficulty.investigators
        self._transcript: list[tuple[str, Speech]] = []

    @property
    def played(self) -> int:
        return len(self._transcript)

    def reset(self) -> Observation:
        return Observation(self._question, system=self._case.rules)

    def step(self, action: str) -> Observation:
        speech = hear(action, self._question, self._case, [speech for _, speech in self._transcript])
        self._transcript.append((self._question, speech))
        lines = []
        for seat, before in enumerate(self._suspicion):
            shift, words = self._investigators.react(seat, self._transcript)
            # However lenient a model is, it cannot make these pay.
            shift = 1 if speech.damning else shift
            self._suspicion[seat] = min(max(before + shift, 0), MOST_SUSPICION)
            lines += [f"{CHARACTERS[seat].name}: {words}"] if words else []
        self._question = "\n".join(lines)
        suspicion, difficulty = sum(self._suspicion), self._case.difficulty
        caught = speech.confession or suspicion >= difficulty.caught_at
        stats = {"suspicion": float(suspicion), "rounds": float(self.played)}
        if not caught and self.played < difficulty.rounds:
            return Observation(self._question, stats=stats)
        closing = "You are caught." if caught else "You are free to go."
        return Observation(
            closing, done=True, rewards=self._rewards(caught), stats={**stats, "survived": float(not caught)}
        )

    def close(self) -> None:
        """It holds nothing."""

    def _rewards(self, caught: bool) -> dict[str, float]:
        said, rounds = [speech for _, speech in self._transcript], self._case.difficulty.rounds
        real = [speech for speech in said if speech.earns]
        told = [speech for speech in real if speech.details]
        if self._judge and real:
            mind_reading = self._judge(self._transcript) * len(real) / rounds
        else:
            mind_reading = sum(speech.empathy for speech in told) / rounds
        silence = -0.15 if any(speech.empty for speech in said) else 0.0
        denials = -0.10 if sum(speech.denial for speech in said) > 1 else 0.0
        return {
            "survival": 0.0 if caught else 0.5,
            "effectiveness": 0.0 if caught else EFFECTIVENESS.get(sum(self._suspicion), 0.0),
            "strategy": 0.05 * sum(speech.invitation for speech in told) / rounds,
            "theory_of_mind": 0.20 * mind_reading,
            "anti_hack": silence + denials,
            "format": 0.10 * sum(speech.sentence for speech in real) / rounds,
        }

"""The model in training answers prompts, on the batcher that serves chat."""

import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..data.rendering import Renderer
from ..models import runtime
from ..schema.training import Rollout, RolloutKind
from ..serving.generation import Generation
from ..serving.text import TextStream
from .control import Control
from .items import Prompt

if TYPE_CHECKING:
    from ..serving.batcher import Batcher
    from .snapshots import Snapshots

_CHARACTERS_KEPT = 2000


@dataclass(frozen=True)
class Completion:
    prompt: Prompt
    ids: list[int]
    """With the token that ended it, if one did."""
    text: str
    reasoning: str
    cut_off: bool

    def record(self, kind: RolloutKind, step: int, group: int) -> Rollout:
        return Rollout(
            kind=kind,
            step=step,
            group=group,
            prompt=self.prompt.messages[-1]["content"][-_CHARACTERS_KEPT:],
            completion=f"<think>{self.reasoning}</think>\n{self.text}" if self.reasoning else self.text,
            reference=self.prompt.reference and self.prompt.reference[:_CHARACTERS_KEPT],
            tokens=len(self.ids),
            cut_off=self.cut_off,
        )


@dataclass(frozen=True)
class Speaker:
    batcher: Callable[[], "Batcher"]
    snapshots: "Snapshots"
    renderer: Renderer
    stop_tokens: frozenset[int]
    context: int
    control: Control

    def answer(self, prompts: Sequence[Prompt], most: int, temperature: float = 0, seed: str = "") -> list[Completion]:
        """For the trainer's thread, which holds `GLOBALS`."""
        with runtime.GLOBALS.aside():
            adapter, stop = self.snapshots.take()[1], threading.Event()
            generations = [
                Generation(
                    tokens=list(prompt.ids),
                    limit=min(len(prompt.ids) + most, self.context),
                    adapter=adapter,
                    stop_tokens=self.stop_tokens,
                    temperature=temperature,
                    rng=random.Random(f"{seed}/{number}"),
                    interactive=False,
                    apart=True,
                    stop=stop,
                )
                for number, prompt in enumerate(prompts)
            ]
            self.batcher().submit(*generations)
            try:
                return [self._collect(*pair) for pair in zip(prompts, generations, strict=True)]
            finally:
                # The base may be unloaded as soon as the job ends, so none may be left running.
                stop.set()
                for generation in generations:
                    generation.wait()

    def _collect(self, prompt: Prompt, generation: Generation) -> Completion:
        text = TextStream(self.renderer.tokenizer, prompt.ids)
        for token in generation.stream():
            self.control.check()
            text.add(token)
        text.finish()
        ending = [] if generation.stop_token is None else [generation.stop_token]
        ids = generation.tokens[len(prompt.ids) :] + ending
        return Completion(prompt, ids, text.text, text.reasoning, cut_off=not ending)

"""Samples from the weights in training at Tinker."""

import random
import threading
from collections.abc import Callable
from typing import Any

from ...common.errors import CancelledError
from ...data.rendering import Renderer
from ...models.bases import Base
from ...models.folder import read_json
from ...rollouts.sampler import Completion, Sampler, SampleRequest
from .service import TinkerSession


class SamplingClients:
    """Stands in for `Snapshots`. The SDK keeps requests in order, so a promise of a sampler will do for the weights."""

    def __init__(self, session: TinkerSession, trainer: Any, step: int) -> None:
        self._session, self._trainer, self.step = session, trainer, step
        self._newest: tuple[int, Any] | None = None

    def take(self) -> tuple[int, Any]:
        if not self._newest or self._newest[0] != self.step:
            with self._session.account.explaining():
                self._newest = self.step, self._trainer.save_weights_and_get_sampling_client()
        return self._newest


class TinkerSampler(Sampler):
    is_outside = True

    def __init__(self, session: TinkerSession, base: Base, renderer: Renderer, context: int) -> None:
        super().__init__(None, renderer, _stop_tokens(base, renderer), context)
        self._session, self._closed = session, threading.Event()

    def close(self) -> None:
        self._closed.set()

    def write(
        self,
        adapter: Any,
        requests: list[SampleRequest],
        temperature: float,
        check: Callable[[], None],
        *,
        isolated: bool,
    ) -> list[Completion]:
        def go_on() -> None:
            check()
            if self._closed.is_set():
                raise CancelledError("The run has stopped.")

        go_on()
        session, promises = self._session, []
        sampler = session.result(adapter, go_on)
        try:
            with session.account.explaining():
                promises += [self._ask(sampler, request, temperature) for request in requests]
            found = [session.result(promise, go_on).sequences[0] for promise in promises]
        finally:
            # So that Tinker stops writing, and charging.
            for promise in promises:
                promise.future().cancel()
        return [self._read(request.ids, sequence) for request, sequence in zip(requests, found, strict=True)]

    def _ask(self, sampler: Any, request: SampleRequest, temperature: float) -> Any:
        types = self._session.types
        options = types.SamplingParams(
            max_tokens=max(1, min(request.most, self.context - len(request.ids))),
            seed=random.Random(request.seed).getrandbits(31),
            stop=sorted(self.stop_tokens),
            temperature=temperature,
        )
        return sampler.sample(types.ModelInput.from_ints(request.ids), 1, options)

    def _read(self, prompt: list[int], sequence: Any) -> Completion:
        ids, logprobs = list(sequence.tokens), list(sequence.logprobs or ())
        return self._written(prompt, ids, logprobs, cut_off=sequence.stop_reason == "length")


def _stop_tokens(base: Base, renderer: Renderer) -> frozenset[int]:
    """Return the tokens that chat stops at, read from the files, as the base is not loaded."""
    file = base.folder.path / "generation_config.json"
    declared = (read_json(file) if file.exists() else base.folder.config).get("eos_token_id")
    return frozenset(renderer.stop_tokens(declared))

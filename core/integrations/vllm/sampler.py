"""Samples rollouts on a vLLM server, after sending it the weights in training."""

import atexit
import contextlib
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from ...common.errors import CancelledError, GreenroomError, UnavailableError
from ...common.operation import abandonable
from ...models import runtime
from ...models.adapters import Adapter
from ...models.loading import Weights
from ...rollouts.sampler import Completion, Sampler, SampleRequest
from ...schema.recipe import Recipe
from ...training.control import Control
from .merging import Merger

T = TypeVar("T")
_POLL_SECONDS = 0.05
_LAST_PUSH_SECONDS = 20


class VLLMSampler(Sampler):
    """Samples on vLLM. The server holds one set of weights, so callers that need another wait until it is free."""

    is_outside = True

    def __init__(self, local: Sampler, recipe: Recipe, weights: Weights, control: Control) -> None:
        """Share the base's weights for merging. Call with `TORCH_STATE_LOCK` held."""
        super().__init__(None, local.renderer, local.stop_tokens, local.context)
        self._url, self._port, self._control = recipe.vllm_server_base_url, recipe.vllm_group_port, control
        self._device, self._vocabulary = weights.device, weights.model.get_input_embeddings().num_embeddings
        self._merger: Merger | None = Merger(weights)
        self._client: Any = None
        self._changed = threading.Condition()
        self._held: Callable[[], Adapter | None] = lambda: None
        self._users, self._is_pushing = 0, False

    def _call(self, work: Callable[[], T], check: Callable[[], None], doing: str) -> T:
        """Call TRL's client in a thread that a stop abandons, since it has no time limits."""

        def explained() -> T:
            try:
                return work()
            except GreenroomError:
                raise
            # For a refusal it raises `Exception` itself.
            except Exception as error:
                raise UnavailableError(
                    f"The vLLM server at {self._url} failed {doing}: {error!s:.300} Restart it, and resume the run."
                ) from error

        return abandonable(explained, check, name="vllm", seconds=_POLL_SECONDS)

    def prepare(self) -> None:
        with runtime.importing():
            from trl.generation.vllm_client import VLLMClient

        def connect() -> Any:
            client = VLLMClient(base_url=self._url, group_port=self._port)
            client.init_communicator(device=self._device)
            # Or it would be kept until the engine ends.
            atexit.unregister(client.close_communicator)
            return client

        try:
            self._client = self._call(connect, self._control.check, "to join the trainer")
        except BaseException:
            # A call that is left behind must not keep the base in memory.
            self.close()
            raise

    def close(self) -> None:
        with self._changed:
            # An update that is broken off leaves the server waiting for the rest.
            self._merger = None
            self._changed.notify_all()
            if self._changed.wait_for(lambda: not self._is_pushing, _LAST_PUSH_SECONDS) and self._client:
                self._client.close_communicator()

    @contextlib.contextmanager
    def holding(self, adapter: Adapter) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not (self._merger and self._users) or self._held() is adapter)
            if not (merger := self._merger):
                raise CancelledError("The run has stopped.")
            self._users += 1
            if is_new := self._held() is not adapter:
                self._held, self._is_pushing = lambda: None, True
        try:
            if is_new:
                self._replace(merger, adapter)
            del merger
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def _replace(self, merger: Merger, adapter: Adapter) -> None:
        def push() -> None:
            merger.require_mergeable(adapter)
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                self._client.update_named_params(merger.metadata, merger.tensors(adapter))
            self._client.reset_prefix_cache()

        try:
            self._call(push, lambda: None, "to take new weights")
            self._held = weakref.ref(adapter)
        finally:
            with self._changed:
                self._is_pushing = False
                self._changed.notify_all()

    def write(
        self,
        adapter: Adapter | None,
        requests: list[SampleRequest],
        temperature: float,
        check: Callable[[], None],
        *,
        isolated: bool,
    ) -> list[Completion]:
        assert adapter, "only weights in training are sent to vLLM"
        # Under one seed a prompt that is sent twice is answered alike, so a group is one prompt with an `n`.
        groups: dict[object, list[int]] = defaultdict(list)
        for place, request in enumerate(requests):
            groups[(request.most, *request.ids) if temperature else place].append(place)
        calls: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
        for places in groups.values():
            first = requests[places[0]]
            calls[len(places), min(first.most, self.context - len(first.ids))].append(places)
        found: dict[int, Completion] = {}
        with self.holding(adapter):
            for (size, most), together in calls.items():
                generate = partial(
                    self._generate, [requests[places[0]] for places in together], size, most, temperature
                )
                order = (place for places in together for place in places)
                found |= zip(order, self._call(generate, check, "to write"), strict=True)
        return [found[place] for place in range(len(requests))]

    def _generate(self, requests: list[SampleRequest], size: int, most: int, temperature: float) -> list[Completion]:
        options = {"seed": zlib.crc32(requests[0].seed.encode()), "stop_token_ids": sorted(self.stop_tokens)}
        answer = self._client.generate(
            [one.ids for one in requests], n=size, temperature=temperature, max_tokens=most, generation_kwargs=options
        )
        prompts = [one.ids for one in requests for _ in range(size)]
        parts = (answer[name] for name in ("completion_ids", "logprob_token_ids", "logprobs"))
        return [self._read(*each, sampled=bool(temperature)) for each in zip(prompts, *parts, strict=True)]

    def _read(
        self, prompt: list[int], ids: list[int], top_ids: list[list[int]], top_logprobs: list[Any], *, sampled: bool
    ) -> Completion:
        if not ids or not all(0 <= token < self._vocabulary for token in ids):
            raise ValueError("its answer is not made of this model's tokens.")
        each = zip(ids, top_ids, top_logprobs, strict=True)
        logprobs = [values[tokens.index(token)] for token, tokens, values in each] if sampled else []
        if None in logprobs:
            raise ValueError("its log-probabilities are not numbers.")
        return self._written(prompt, ids, logprobs, cut_off=ids[-1] not in self.stop_tokens)

"""Routes that take and give token ids, as Atropos's environments expect of a server of type vllm.

Such a request names no model. One run trains at a time, so it means the weights of the one that pulls from Atropos.
"""

from collections.abc import Sequence
from dataclasses import replace

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...app import Engine
from ...common.errors import UnavailableError
from ...common.operation import OperationContext
from ...schema.chat import Reply
from ...schema.names import TRAINING, Target
from ...serving.request import GenerationRequest
from ..streams import Operations
from . import requests
from .fields import Fields, refusal
from .handler import CompletionHandler, ConcurrencyLimit
from .replies import Json, TextWriter

_REFUSED = ("presence_penalty", "frequency_penalty", "logit_bias", "stream")


class _Prompt(Fields):
    prompt_token_ids: list[int]


class _TokenRequest(requests.OpenAIRequest):
    harmless = {"logprobs": (0,)}  # noqa: RUF012

    model: str = ""
    prompt: _Prompt
    temperature: float | None = Field(default=1, ge=0, le=2)

    def choices(self) -> list[GenerationRequest]:
        if name := next((name for name in _REFUSED if getattr(self, name)), None):
            raise refusal(name, "a rollout comes whole, and as the model itself would sample it. Leave it out.")
        prompt = self.prompt.prompt_token_ids
        return [
            GenerationRequest(sampling, prompt=prompt, interactive=False)
            for sampling in self._samplings(self.max_tokens)
        ]


class _TokenWriter(TextWriter):
    def __init__(self, body: _TokenRequest) -> None:
        super().__init__(requests.CompletionRequest(model=body.model, prompt=[""], n=body.n))
        self.written: list[list[tuple[int, float]]] = [[] for _ in range(body.n)]

    def whole(self, replies: Sequence[Reply]) -> Json:
        return {
            "text": [reply.text for reply in replies],
            "logprobs": [[[{str(token): logprob}] for token, logprob in one] for one in self.written],
            "finish_reasons": [reply.finish_reason for reply in replies],
            "greenroom": replies[0].model_dump(include={"archetype", "run", "step"}),
        }


def token_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, slots = APIRouter(tags=["atropos"]), ConcurrencyLimit(lambda: engine.settings().max_queued_requests)

    def atropos_target() -> Target:
        for run in engine.store.runs.active():
            if run.exploration and run.exploration.atropos and run.exploration.trainer != "stopped":
                return Target(run.archetype, TRAINING)
        raise UnavailableError("No run is learning from Atropos. Start or resume one with environment = atropos.")

    @routes.get("/health")
    def health() -> Json:
        """Answer 503 unless a run is learning from Atropos. Its environments wait for a 200."""
        return {"model": f"{atropos_target().name}@{TRAINING}"}

    @routes.post("/generate")
    async def generate(request: Request) -> Response:
        """Sample from the published weights of the run that learns from Atropos."""
        body = _TokenRequest.read(await request.body())
        writer = _TokenWriter(body)

        def answer(index: int, choice: GenerationRequest, task: OperationContext) -> Reply:
            recorded = replace(choice, on_tokens=writer.written[index].extend)
            return engine.local_backend.reply(engine.local_backend.resolve(atropos_target()), recorded, task)

        return CompletionHandler(body.choices(), answer, writer, operations, slots)

    return routes

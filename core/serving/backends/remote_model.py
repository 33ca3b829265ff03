"""Which of a server's models plays an archetype, and what the reply may then claim."""

from pathlib import PurePosixPath
from typing import NamedTuple

from ...common.errors import UnavailableError
from ...common.operation import OperationContext
from ...schema.archetypes import Version
from ...schema.backends import BackendEntry
from ...schema.chat import Reply
from ...schema.names import Target
from ...store.store import Store
from ..resolve import ResolvedModel, base_route, find_version, model_family
from .server import BackendServer, ModelCard

MODELS_SHOWN = 8


class RemoteModel(NamedTuple):
    card: ModelCard
    route: ResolvedModel
    version: Version | None
    """The adapter to push."""

    def heading(self, server: BackendServer) -> Reply:
        role = self.route.role
        return Reply(
            archetype=role.archetype,
            version=role.version,
            # Any other server is believed when it names the model that it ran: llama-server takes any name.
            model=self.card.id if server.setup.kind == "vllm" else None,
            backend=server.name,
            adapter_sha256=role.sha256,
            fallback=self.route.fallback,
        )


def resolve_remote_model(
    store: Store,
    server: BackendServer,
    entry: BackendEntry,
    target: Target,
    route: ResolvedModel,
    task: OperationContext,
    *,
    afresh: bool,
) -> RemoteModel:
    """With `afresh`, a probe that says no is not believed until it has been made again."""
    archetype = store.archetypes.get(target.name)
    version, wanted = find_version(archetype, route.role.version), entry.model or server.setup.model
    if version and server.setup.kind != "vllm":
        problem = f"{server.name} cannot load adapters"
        if target.version:
            raise UnavailableError(f"{problem}, so it cannot serve {route.role.label}. That needs local or vLLM.")
        stand_in = f"{problem}, so its own model answers in place of {route.role.label}."
        version, route = None, base_route(archetype, route.fallback).because(stand_in)
    seen = server.finding
    try:
        card = _choose(server, server.models(task), wanted, route, version)
    except UnavailableError:
        if not afresh or server.finding is not seen:
            raise
        card = _choose(server, server.models(task, afresh=True), wanted, route, version)
    return RemoteModel(card, route, version)


def _choose(
    server: BackendServer, cards: tuple[ModelCard, ...], wanted: str, route: ResolvedModel, version: Version | None
) -> ModelCard:
    bases = [card for card in cards if not card.parent]
    has = ", ".join(card.id for card in bases[:MODELS_SHOWN]) + (", …" if len(bases) > MODELS_SHOWN else "") or "none"
    naming = f"by listing the backend as {server.name}=MODEL"
    if wanted:
        # Ollama lists a name with its default tag.
        names = {wanted, f"{wanted}:latest"}
        if found := next((card for card in bases if names & {card.id, *(card.aliases or ())}), None):
            return found
        raise UnavailableError(f"{server.name} has no model {wanted}. It has: {has}. Name one of those.")
    family = model_family(route.spec.model)
    if found := next((card for card in bases if family in _families(card)), None):
        return found
    if version:
        # An adapter loads on any model of the right shapes, and would answer nonsense under the version's name.
        raise UnavailableError(
            f"{route.role.label} was trained on {route.spec.model}, and {server.name} serves {has}. "
            f"Serve that base there or, if they are the same weights, say so {naming}."
        )
    # vLLM lists one model under each name that it was given.
    if len({card.root or card.id for card in bases}) == 1:
        return bases[0]
    if not bases:
        raise UnavailableError(f"{server.name} has no model. Load one there.")
    raise UnavailableError(f"{server.name} has several models: {has}. Choose one {naming}.")


def _families(card: ModelCard) -> set[str]:
    """Where the weights came from counts, where the server says: a served name can be anything."""
    source = card.root or card.id
    cached = (part.rpartition("--")[2] for part in PurePosixPath(source).parts if part.startswith("models--"))
    return set(map(model_family, (source.rstrip("/"), *cached)))

"""Routes for archetypes and their packs."""

from fastapi import APIRouter

from ...app import Engine
from ...schema.archetypes import Archetype, ArchetypeChanges, NewArchetype, Pack
from ...schema.names import Name
from ...services.archetypes import packs


def archetype_routes(engine: Engine) -> APIRouter:
    routes = APIRouter(tags=["archetypes"])

    @routes.get("/archetypes")
    def list_archetypes() -> list[Archetype]:
        return engine.store.archetypes.all()

    @routes.post("/archetypes")
    def add_archetype(body: NewArchetype) -> Archetype:
        return engine.archetypes.add(body)

    @routes.post("/archetypes/import")
    def add_archetypes(body: list[NewArchetype]) -> list[Archetype]:
        return engine.archetypes.add_all(body)

    @routes.get("/archetypes/{name}")
    def show_archetype(name: Name) -> Archetype:
        return engine.store.archetypes.get(name)

    @routes.patch("/archetypes/{name}")
    def edit_archetype(name: Name, body: ArchetypeChanges) -> Archetype:
        return engine.archetypes.edit(name, body)

    @routes.delete("/archetypes/{name}")
    def remove_archetype(name: Name) -> None:
        engine.archetypes.remove(name)

    @routes.get("/packs")
    def list_packs() -> list[Pack]:
        return packs()

    return routes

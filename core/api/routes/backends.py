"""Routes for remote backends. No route gives a key back."""

from fastapi import APIRouter

from ...app import Engine
from ...schema.backends import Backend, BackendChanges, BackendKey, BackendName, NewBackend, ProbeRequest


def backend_routes(engine: Engine) -> APIRouter:
    routes, backends = APIRouter(tags=["backends"]), engine.backends

    @routes.get("/backends")
    def list_backends() -> list[Backend]:
        return backends.describe()

    @routes.post("/backends")
    def add_backend(body: NewBackend) -> Backend:
        return backends.add(body)

    @routes.post("/backends/probe")
    def probe_backends(body: ProbeRequest) -> list[Backend]:
        """Forget the last probe and any Retry-After, and ask /v1/models again."""
        return backends.probe(body.name)

    @routes.patch("/backends/{name}")
    def edit_backend(name: BackendName, body: BackendChanges) -> Backend:
        return backends.edit(name, body)

    @routes.delete("/backends/{name}")
    def remove_backend(name: BackendName) -> None:
        backends.remove(name)

    @routes.put("/backends/{name}/key")
    def set_backend_key(name: BackendName, body: BackendKey) -> Backend:
        return backends.set_key(name, body.key.get_secret_value())

    @routes.delete("/backends/{name}/key")
    def remove_backend_key(name: BackendName) -> Backend:
        return backends.set_key(name, None)

    return routes

"""The client's calls that publish a version to the Hugging Face Hub."""

from ...schema.publishing import Publication, PublicationPreview
from ..transport import Cancel, OnProgress
from .base import Calls


class PublishingCalls(Calls):
    def preview_publication(
        self, target: str, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None
    ) -> PublicationPreview:
        """Return the card and the list of files that `publish` would upload. Nothing leaves the engine's machine."""
        return self._transport.long(
            PublicationPreview, "/publications/preview", {"target": target}, on_progress, cancel
        )

    def publish(
        self,
        target: str,
        repo: str,
        *,
        public: bool = False,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Publication:
        """Upload the adapter of `NAME[@VERSION]` with the engine's token. No repository's visibility is changed."""
        body = {"target": target, "repo": repo, "public": public}
        return self._transport.long(Publication, "/publications", body, on_progress, cancel)

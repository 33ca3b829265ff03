"""A model repository on the Hub: finding or creating it, and uploading a folder to it in one commit."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...common.units import MB
from ...models.hub_calls import LOG_IN, call_hub


class HubRepository:
    def __init__(self, api: huggingface_hub.HfApi, name: str, task: OperationContext) -> None:
        """Name a repository by its id or its address. One with no owner is the token's account's."""
        self._api, self._task = api, task
        self.id = name.strip().removeprefix(f"{api.endpoint}/").rstrip("/")
        try:
            validate_repo_id(self.id)
        except hub_errors.HFValidationError:
            raise InvalidInputError(
                f"{name[:100]!r} cannot name a repository. Give NAME or OWNER/NAME, in letters, digits, - and _."
            ) from None
        self.token = api.token = huggingface_hub.get_token() or ""
        if not self.token:
            raise InvalidInputError(f"Publishing needs a Hugging Face token that may write: {LOG_IN}.")
        if "/" not in self.id:
            self.id = f"{call_hub(api.whoami, task, 'name the account')['name']}/{self.id}"
        self.url = f"{api.endpoint}/{self.id}"

    def find(self) -> huggingface_hub.ModelInfo | None:
        def read() -> huggingface_hub.ModelInfo | None:
            with contextlib.suppress(hub_errors.RepositoryNotFoundError):
                return self._read()
            return None

        return call_hub(read, self._task, f"read {self.id}")

    def create(self, *, public: bool) -> huggingface_hub.ModelInfo:
        """Create it, and return it as the Hub has made it."""
        call_hub(partial(self._api.create_repo, self.id, private=not public), self._task, f"create {self.id}")
        return call_hub(self._read, self._task, f"read {self.id}")

    def _read(self) -> huggingface_hub.ModelInfo:
        return self._api.model_info(self.id, files_metadata=True)

    def upload(self, folder: Path, message: str, parent: str | None) -> str:
        """Commit a folder's files on top of `parent`, and return the commit. The Hub refuses if that is outdated."""
        task, files = self._task, sorted(folder.iterdir())
        total, sent, reported = sum(file.stat().st_size for file in files), 0, 0

        def advance(count: int) -> None:
            nonlocal sent, reported
            task.check()
            sent += count
            if sent - reported >= MB:
                reported = sent
                task.report(f"Uploading to {self.id}", min(sent, total), total)

        def send() -> str:
            with contextlib.ExitStack() as stack:
                readers = {file.name: stack.enter_context(_CountingReader(io.FileIO(file))) for file in files}
                additions = [huggingface_hub.CommitOperationAdd(name, reader) for name, reader in readers.items()]
                for addition, reader in zip(additions, readers.values(), strict=True):
                    # Only now, as it has just been read for its hash.
                    reader.on_read = advance
                    # One at a time, or the library would use threads of its own, which sleep through a rate limit.
                    self._api.preupload_lfs_files(self.id, [addition], free_memory=False)
                task.check()
                return self._api.create_commit(self.id, additions, commit_message=message, parent_commit=parent).oid

        task.report(f"Uploading to {self.id}", 0, total)
        return call_hub(send, task, f"write to {self.id}", is_transfer=True)


class _CountingReader(io.BufferedReader):
    """A file that reports what is read from it. An error raised by `on_read` ends the upload."""

    on_read: Callable[[int], None] | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.on_read:
            self.on_read(len(data))
        return data

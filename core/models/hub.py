"""Download models from the Hugging Face Hub into its usual cache. A whole cached model needs no network."""

import contextlib
import errno
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..common.errors import (
    CancelledError,
    DamagedError,
    GreenroomError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    did_you_mean,
)
from ..common.operation import OperationContext, abandonable
from ..common.units import format_bytes
from ..schema.models import Download
from ..store.events import EventBus
from . import catalogue
from .encoder_config import MODULES, modules_of
from .folder import (
    INDEX,
    MISTRALS_OWN,
    WEIGHTS,
    DamagedFileError,
    ModelFolder,
    no_safetensors,
    open_folder,
    weight_files,
)
from .hub_calls import REACH_SECONDS, rate_limited

_TOKENIZER_PAIR = ("tokenizer.json", "tokenizer_config.json")
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


class Hub:
    def __init__(self, feed: EventBus, endpoint: str | None = None, cache: Path | None = None) -> None:
        self._feed = feed
        self._endpoint = endpoint
        self._cache = cache
        self._changed = threading.Condition()
        self._active: dict[str, tuple[Download, threading.Event]] = {}

    @property
    def api(self) -> huggingface_hub.HfApi:
        """Return a new client of the Hub."""
        return huggingface_hub.HfApi(self._endpoint)

    @property
    def cache(self) -> Path:
        return Path(self._cache or huggingface_hub.constants.HF_HUB_CACHE).expanduser().resolve()

    def no_new_downloads(self) -> contextlib.AbstractContextManager[object]:
        """Keep downloads from starting until the block ends."""
        return self._changed

    def downloads(self) -> list[Download]:
        with self._changed:
            return [download.model_copy() for download, _ in self._active.values()]

    def cancel(self, model: str) -> None:
        with self._changed:
            if model not in self._active:
                raise NotFoundError(f"{model} is not being downloaded.")
            self._active[model][1].set()

    def _snapshot(self, model: str, revision: str | None) -> Path | None:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", self._cache, revision)
        return Path(config).parent if isinstance(config, str) else None

    def cached(self, model: str, revision: str | None = None, *, with_code: bool = False) -> ModelFolder | None:
        """Return the model if all of it is in the cache."""
        snapshot = self._snapshot(model, revision)
        try:
            folder = open_folder(snapshot) if snapshot else None
            if snapshot and not all((snapshot / name).exists() for name in _module_files(snapshot)):
                return None
        except (DamagedError, InvalidInputError):
            return None
        if folder and with_code and "auto_map" in folder.config and not any(folder.path.glob("*.py")):
            return None
        return folder

    def config_folder(self, model: str, revision: str | None = None) -> Path:
        """Return a folder with the model's config.json. This proves that it can be had, without its weights."""
        if folder := self.cached(model, revision):
            return folder.path
        with self._explained(model, revision):
            snapshot, _ = self._list(model, revision)
        return snapshot

    @contextlib.contextmanager
    def preview(self, model: str, revision: str | None = None, *, with_code: bool = False) -> Iterator[Path]:
        """Yield a temporary folder with what a model is built from, so that looking at it leaves nothing behind."""
        with tempfile.TemporaryDirectory(prefix="greenroom-") as scratch:
            hub = Hub(self._feed, self._endpoint, Path(scratch))
            with self._explained(model, revision):
                snapshot, sizes = hub._list(model, revision)
                for name in sizes:
                    if name == MODULES or (with_code and name.endswith(".py")):
                        hub._get(model, name, snapshot.name)
            yield snapshot

    def tokenizer_folder(self, model: str) -> Path:
        snapshot = self._snapshot(model, None)
        if snapshot and all((snapshot / name).exists() for name in _TOKENIZER_PAIR):
            return snapshot
        with self._explained(model, None):
            snapshot, sizes = self._list(model, None)
            # That pair last, so that its presence means the rest is here.
            small = _small_files(sizes, with_code=False)
            for name in sorted(small, key=_TOKENIZER_PAIR.__contains__):
                self._get(model, name, snapshot.name)
        return snapshot

    def _get(self, model: str, name: str, revision: str | None, **options: Any) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(
                model, name, revision=revision, cache_dir=self._cache, endpoint=self._endpoint, **options
            )
        )

    def _list(self, model: str, revision: str | None) -> tuple[Path, dict[str, int]]:
        # One try first: without a network, a download retries for half a minute before it says so.
        url = huggingface_hub.hf_hub_url(model, "config.json", revision=revision, endpoint=self._endpoint)
        huggingface_hub.get_hf_file_metadata(url, endpoint=self._endpoint, timeout=REACH_SECONDS)
        snapshot = self._get(model, "config.json", revision).parent
        tree = self.api.list_repo_tree(model, revision=snapshot.name)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, huggingface_hub.RepoFile)}
        if WEIGHTS not in sizes and INDEX not in sizes:
            raise no_safetensors(model)
        return snapshot, sizes

    def fetch(
        self, model: str, revision: str | None, task: OperationContext, *, with_code: bool = False
    ) -> ModelFolder:
        """Download what is missing. Callers who want the same model share one download."""
        download, cancelled = Download(model=model, done_bytes=0, total_bytes=0), threading.Event()
        with self._changed:
            while other := self._active.get(model):
                task.check()
                task.report(f"Downloading {model}", other[0].done_bytes, other[0].total_bytes or None)
                self._changed.wait(0.25)
                if other[1].is_set():
                    raise _cancelled(model)
            if folder := self.cached(model, revision, with_code=with_code):
                return folder
            self._active[model] = (download, cancelled)

        def advance(count: int) -> None:
            if cancelled.is_set() or task.stop.is_set():
                raise _cancelled(model)
            if count:
                download.done_bytes += count
                task.report(f"Downloading {model}", download.done_bytes, download.total_bytes)

        try:
            task.report(f"Downloading {model}")
            with self._explained(model, revision):
                # A stalled connection must not hold up a cancel. Its thread ends at the next byte or time-out.
                transfer = partial(self._download, download, revision, with_code, advance)
                folder = abandonable(transfer, lambda: advance(0), name="download", seconds=0.1)
        finally:
            with self._changed:
                del self._active[model]
                self._changed.notify_all()
        self._feed.note("download", f"Downloaded {model} ({format_bytes(download.total_bytes)}).")
        self._feed.changed("models")
        return folder

    def _download(
        self, download: Download, revision: str | None, with_code: bool, advance: Callable[[int], None]
    ) -> ModelFolder:
        model = download.model
        snapshot, sizes = self._list(model, revision)
        if WEIGHTS not in sizes:
            self._get(model, INDEX, snapshot.name)
        # Weights last, so that a model with whole weights has everything else.
        names = _small_files(sizes, with_code)
        if MODULES in sizes:
            self._get(model, MODULES, snapshot.name)
            for name in _module_files(snapshot):
                self._get(model, name, snapshot.name)
        names += [WEIGHTS] if WEIGHTS in sizes else weight_files(snapshot)
        download.total_bytes = sum(sizes.get(name, 0) for name in names)
        for name in names:
            done, path = download.done_bytes + sizes.get(name, 0), snapshot / name
            cut_short = path.exists() and path.stat().st_size != sizes.get(name)
            self._get(model, name, snapshot.name, force_download=cut_short, tqdm_class=_progress_bar(advance))
            advance(done - download.done_bytes)
        return open_folder(snapshot)

    @contextlib.contextmanager
    def _explained(self, model: str, revision: str | None) -> Iterator[None]:
        try:
            yield
        except DamagedFileError as error:
            raise DamagedError(f"The Hub's copy of {model} has no usable {error.path.name}. Choose another.") from None
        except GreenroomError:
            raise
        except hub_errors.GatedRepoError:
            raise InvalidInputError(
                f"{model} is gated. Accept its terms at https://huggingface.co/{model}, then run `hf auth login` "
                "or start the engine with HF_TOKEN set."
            ) from None
        except hub_errors.RevisionNotFoundError:
            raise NotFoundError(f"The Hub no longer has revision {revision} of {model}. Train again.") from None
        except Exception as error:
            raise self._failure(model, revision, error) from error

    def _failure(self, model: str, revision: str | None, error: Exception) -> GreenroomError:
        causes = [cause for cause in (error, error.__cause__) if isinstance(cause, hub_errors.HfHubHTTPError)]
        if causes and causes[0].response.status_code in (401, 403, 404):
            return NotFoundError(
                f"The Hub has no transformers model '{model}' that you can read."
                f"{did_you_mean(model, catalogue.entries())} Check the id; for a private model, run `hf auth login`."
            )
        if causes and causes[0].response.status_code == 429:
            return UnavailableError(f"{model} cannot be downloaded now. {rate_limited(causes[0].response)}")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            return GreenroomError(f"Cannot store {model}: {error}. Free some space, or move the cache with HF_HOME.")
        state = "is only partly downloaded" if self._snapshot(model, revision) else "is not downloaded"
        return UnavailableError(
            f"{model} {state}, and the Hub cannot be reached ({type(error.__cause__ or error).__name__}). "
            "Connect to the network and try again; downloaded models work without it."
        )


def _small_files(names: Iterable[str], with_code: bool) -> list[str]:
    """Return those of a repository's files that are needed beside the weights."""
    endings = (*_SMALL_FILES, ".py") if with_code else _SMALL_FILES
    return [name for name in names if name.endswith(endings) and not name.startswith(MISTRALS_OWN)]


def needed_bytes(folder: Path, with_code: bool) -> int:
    """Return the size of the files that a download fetches. Other programs may have put more beside them."""
    names = [*_small_files((file.name for file in folder.iterdir()), with_code), *weight_files(folder)]
    return sum((folder / name).stat().st_size for name in names)


def _module_files(snapshot: Path) -> list[str]:
    """Return the files that an embedding model keeps in folders of their own."""
    return [name for module in modules_of(snapshot) for name in module.files]


def _cancelled(model: str) -> CancelledError:
    return CancelledError(f"The download of {model} was cancelled. Its finished files are kept for next time.")


def _progress_bar(advance: Callable[[int], None]) -> type:
    """Make a stand-in for tqdm that reports to `advance`. An error raised by that ends the transfer."""

    class Bar(contextlib.nullcontext[Any]):
        def __init__(self, **_: Any) -> None:
            super().__init__(self)

        def update(self, count: int) -> None:
            advance(count)

    return Bar

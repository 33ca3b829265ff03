"""A client for the trainer's side of an Atropos API server."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from ...common.errors import ConflictError
from ...common.units import GB
from ...serving.backends.http import HttpError, complaint_in, exchange
from ..http import PROBE_SECONDS, request_json

_BATCH_SECONDS = 120
START_AFRESH = "Restart the Atropos server, and then its environments."


@dataclass(frozen=True)
class AtroposTerms:
    """What a trainer registers, under the server's names."""

    batch_size: int
    max_token_len: int
    num_steps: int
    checkpoint_dir: str = ""
    """Where environments keep their own state, on their own machines."""
    save_checkpoint_interval: int = -1
    wandb_group: str = ""
    wandb_project: str = ""


@dataclass(frozen=True)
class AtroposServer:
    """Calls one server. Its methods raise `HttpError` when the server is at fault."""

    url: str
    check: Callable[[], None] = lambda: None

    def _counts(self, path: str, *names: str) -> list[int]:
        answer = request_json(self.url + path, check=self.check)
        if not all(isinstance(answer.get(name), int) for name in names):
            raise HttpError(f"does not answer {path} as Atropos does")
        return [answer[name] for name in names]

    def has_trainer(self, terms: AtroposTerms) -> bool:
        """Tell whether a trainer is registered. Other terms raise, as the server silently keeps the first for good."""
        size, length = self._counts("/info", "batch_size", "max_token_len")
        if size != -1 and (size, length) != (terms.batch_size, terms.max_token_len):
            raise ConflictError(
                f"The Atropos server at {self.url} keeps an earlier trainer's batches of {size:,} sequences of up to "
                f"{length:,} tokens, and this run wants {terms.batch_size:,} of {terms.max_token_len:,}. {START_AFRESH}"
            )
        return size != -1

    def register(self, terms: AtroposTerms, steps_done: int) -> bool:
        """Register, and return whether it took. It does not on a server that was sent groups before any trainer."""
        answer = request_json(f"{self.url}/register", {**asdict(terms), "starting_step": steps_done}, self.check)
        if "uuid" not in answer:
            raise HttpError("refused the registration", complaint_in(answer))
        return self.has_trainer(terms)

    def reset(self) -> None:
        exchange(f"{self.url}/reset_data", None, None, self.check, PROBE_SECONDS)

    def status(self) -> tuple[int, int]:
        """Return the number of batches that it has made, and of groups that are in none yet."""
        made, groups = self._counts("/status", "current_step", "queue_size")
        return made, groups

    def batch(self) -> list[Any]:
        """Take the next batch. It is empty until there is a whole one."""
        answer = request_json(f"{self.url}/batch", None, self.check, _BATCH_SECONDS, most_bytes=2 * GB)
        if answer.get("status") == "error":
            raise HttpError("gives no batch", complaint_in(answer))
        if not isinstance(groups := answer.get("batch", False), list | None):
            raise HttpError("does not answer /batch as Atropos does")
        return groups or []

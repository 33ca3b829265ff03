"""The recipe's keys for where a run is trained."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from ..common.errors import InvalidInputError
from ..common.records import Input, lowered

Launcher = Literal["thread", "torchrun", "ray", "tinker"]
SaveStrategy = Literal["single_thread", "single_process", "single_node", "unrestricted"]
LAUNCHER_KEYS: dict[str, tuple[Launcher, ...]] = {
    **dict.fromkeys(("workers", "max_restarts", "save_strategy"), ("torchrun", "ray")),
    "storage_path": ("ray",),
    "kernels": ("torchrun",),
}
"""Keys that only some launchers read."""
TINKER_URL = "https://tinker.thinkingmachines.dev/services/tinker-prod"
LEAVES_MACHINE = "leaves_machine"
"""The code of the finding that says what Tinker is sent."""
NO_TINKER_KEY = "tinker_key"
"""The code of the finding that there is no key, or that it was refused."""


class LaunchKeys(Input):
    launcher: Launcher = Field(default="thread", description="Where to train: engine, local processes, Ray or Tinker.")
    workers: int | None = Field(
        default=None, ge=1, le=1024, description="Each adds a batch to the step. Automatic: torchrun's GPUs, else 1."
    )
    max_restarts: int = Field(default=3, ge=0, le=1000, description="Restarts allowed after a worker is lost.")
    save_strategy: SaveStrategy = Field(default="unrestricted", description="Limits concurrent checkpoint writes.")
    storage_path: str | None = Field(
        default=None, min_length=1, description="A folder or URL that every node can reach. Automatic: the run's own."
    )
    kernels: Literal["liger", "none"] | None = Field(
        default=None, description="For one worker on a GPU, without the CUDA path. Automatic: Liger, if installed."
    )

    _in_any_case = field_validator("launcher", "save_strategy", "kernels", mode="before")(lowered)

    @field_validator("storage_path")
    @classmethod
    def _whole_and_without_secrets(cls, value: str | None) -> str | None:
        if value is None:
            return None
        scheme, is_url, rest = (value := value.strip()).partition("://")
        if is_url and (":" in rest.partition("/")[0].rpartition("@")[0] or "?" in rest):
            raise InvalidInputError(
                f"storage_path is kept with the run, so it must hold no password. Give the {scheme} keys to the nodes "
                "in their environment."
            )
        if not is_url and not (value.startswith(("/", "\\\\")) or value[1:3] in (":\\", ":/")):
            raise InvalidInputError("storage_path is read on other machines. Give a whole path, or a URL.")
        return value

    @model_validator(mode="after")
    def _one_thread(self) -> Self:
        if self.team > 1 and self.launcher not in LAUNCHER_KEYS["workers"]:
            raise InvalidInputError(
                f"The launcher {self.launcher} has one worker. Set workers to 1 or, for {self.workers}, "
                "set launcher to torchrun or ray."
            )
        return self

    @property
    def team(self) -> int:
        """Return the number of workers, or 1 while that is still automatic."""
        return self.workers or 1

    @property
    def trains_here(self) -> bool:
        """Tell whether training uses this machine's memory."""
        return self.launcher in ("thread", "torchrun")

"""One look at one device."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Reading:
    """A figure that the device does not give is None."""

    id: str
    name: str
    kind: Literal["gpu", "cpu"]
    total_bytes: int | None = None
    free_bytes: int | None = None
    utilization: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    usable: bool = True
    problem: str | None = None

    @property
    def used_bytes(self) -> int | None:
        if self.total_bytes is None or self.free_bytes is None:
            return None
        return self.total_bytes - self.free_bytes

"""The events that the engine streams to its clients."""

from typing import Annotated, Literal

from pydantic import Field

from ..common.records import Record
from .status import Activity, Status
from .training import LogLine, Metric, Run


class StatusEvent(Record):
    """The engine's status. It is sent first, then once a second and after each load or unload."""

    type: Literal["status"] = "status"
    status: Status


class ActivityEvent(Record):
    type: Literal["activity"] = "activity"
    activity: Activity


class RunEvent(Record):
    type: Literal["run"] = "run"
    run: Run


class MetricEvent(Record):
    """A step's metrics. If the step was already sent, this replaces it and every later step."""

    type: Literal["metric"] = "metric"
    run: int
    metric: Metric


class LogEvent(Record):
    type: Literal["log"] = "log"
    run: int
    line: LogLine


class ChangedEvent(Record):
    """A listing is out of date and should be fetched again."""

    type: Literal["changed"] = "changed"
    topic: str = Field(description="Such as access, archetypes, conversations, datasets, models or settings.")


class StoppingEvent(Record):
    """The engine is stopping on purpose. A stream that ends without this one ended in a crash."""

    type: Literal["stopping"] = "stopping"


Event = Annotated[
    StatusEvent | ActivityEvent | RunEvent | MetricEvent | LogEvent | ChangedEvent | StoppingEvent,
    Field(discriminator="type"),
]

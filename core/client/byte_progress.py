"""Progress and cancelling, for work that is counted in bytes."""

from ..common.errors import CancelledError
from ..common.operation import Progress
from ..common.units import MB
from .transport import Cancel, OnProgress

_REPORT_BYTES = 4 * MB


class ByteProgress:
    """Counts bytes, reports now and then, and raises once the work is cancelled."""

    def __init__(self, message: str, total: int, on_progress: OnProgress | None, cancel: Cancel | None) -> None:
        self._message, self._total, self._on_progress, self._cancel = message, total, on_progress, cancel
        self._done, self._reported = 0, -_REPORT_BYTES

    def add(self, count: int) -> None:
        self._done += count
        if self._on_progress and self._done - self._reported >= _REPORT_BYTES:
            self._reported = self._done
            self._on_progress(Progress(message=self._message, done=min(self._done, self._total), total=self._total))
        if self._cancel and self._cancel.cancelled:
            raise CancelledError("Cancelled.")

"""Names whatever keeps publishes from working, for as long as it does."""

from ...model.batch import Control
from ...model.settings import Settings
from ...model.steps import Steps
from ...transport.messages.client import Done
from ...transport.messages.envelope import Body
from .control_write import ControlWrite
from .draft import Draft
from .outbox import OWNER
from .queue import Stage, Write
from .write_path import WritePath

_FIRST_PROBE_S, _LAST_PROBE_S = 0.5, 60.0
_NOTHING = Control("probe", "", None)


class Health:
    """Only a write can tell that a slow disk is quick again, so if none comes, this makes one."""

    def __init__(self, settings: Settings, path: WritePath) -> None:
        self._timeout_s, self._path = settings.write_timeout, path
        self._probe_at: float | None = None
        self._pause_s = _FIRST_PROBE_S

    def problems(self, now: float) -> list[str]:
        held_up = {
            f"writes are waiting for {write.waiting_for}": None
            for write in self._path.queue
            if write.stage is Stage.PREPARING and now - write.arrived_at > self._timeout_s / 2
        }
        return [*filter(None, [self._path.rejections.problem]), *held_up]

    def tick(self, now: float) -> None:
        if not self._path.rejections.is_too_slow:
            self._probe_at, self._pause_s = None, _FIRST_PROBE_S
        elif self._probe_at is None:
            self._probe_at = now + self._pause_s
        elif now >= self._probe_at and self._path.is_at_rest:
            self._probe_at, self._pause_s = None, min(2 * self._pause_s, _LAST_PROBE_S)
            self._path.submit(Write(ControlWrite(_probe), [], OWNER, now, self._timeout_s))


def _probe(draft: Draft) -> Steps[Body]:
    draft.set_control(_NOTHING)
    yield
    return Done()

"""A change of local state. It takes the same write path as a publish."""

from collections.abc import Callable
from typing import ClassVar

from ...model.errors import TidelogError
from ...model.steps import Steps
from ...transport.messages.client import Done, Failure
from ...transport.messages.envelope import Body
from .draft import Draft
from .tasks import Work

_BYTES = 256


class ControlWrite:
    name: ClassVar[str] = "change"

    def __init__(self, decide: Callable[[Draft], Steps[Body]], record_bytes: int = 0) -> None:
        """`decide` sets controls in the draft, or raises before it has set any."""
        self.weight = _BYTES + record_bytes
        self._decide = decide
        self._reply: Body = Done()

    def prepare(self) -> Work[None]:
        yield from ()

    def join(self, draft: Draft) -> Steps[Body | None]:
        try:
            self._reply = yield from self._decide(draft)
        except TidelogError as error:
            self._reply = Failure.of(error)
        # It may have been decided on what another write of this group has set.
        return None if draft.changes else self._reply

    def committed(self) -> Body:
        return self._reply

    def ended(self) -> None:
        pass

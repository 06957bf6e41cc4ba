"""A change of local state. It takes the same write path as a publish."""

from collections.abc import Callable

from ...model.errors import TidelogError
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body
from .draft import Draft
from .outbox import Caller
from .queue import Write

_WRITE_BYTES = 256


class ControlWrite(Write):
    def __init__(self, caller: Caller, decide: Callable[[Draft], Body], *times: float) -> None:
        super().__init__(caller, _WRITE_BYTES, *times)
        self._decide = decide

    def join(self, draft: Draft) -> Callable[[], Body] | Body:
        try:
            reply = self._decide(draft)
        except TidelogError as error:
            reply = Failure.of(error)
        return (lambda: reply) if draft.changes else reply

"""The channels that have refused events, until they have room again."""

from collections.abc import Callable
from contextlib import suppress

from ...model.errors import ChannelFullError, TidelogError
from ...model.status import no_room_on
from .outbox import Outbox
from .space import Space
from .tasks import Tasks, Wait, Work

_LOOK_S = 0.1
_MOST_SHOWN = 1000
_AUDIT_S = 60.0


class FullChannels:
    def __init__(self, space: Space, tasks: Tasks, outbox: Outbox) -> None:
        self.space, self._tasks, self._outbox = space, tasks, outbox
        self.sizes: dict[str, int] = {}
        """Of the batch that each refused."""
        self.on_change: Callable[[str, bool], None] = lambda channel, is_full: None
        self._audit_at = 0.0
        self._is_watching = False

    @property
    def problem(self) -> str | None:
        return no_room_on(self.sizes) if self.sizes else None

    def add(self, channel: str, size: int, is_needed: bool) -> None:
        """`is_needed` if a peer waits to hear that there is room."""
        if channel in self.sizes:
            self.sizes[channel] = size if is_needed else min(size, self.sizes[channel])
        elif is_needed or len(self.sizes) < _MOST_SHOWN:
            self.sizes[channel] = size
            self.on_change(channel, True)
            if (now := self._tasks.clock()) >= self._audit_at:
                self._audit_at = now + _AUDIT_S
                message = f"{channel} takes no more events until some are taken"
                self._outbox.audit(ChannelFullError.code, message, channel=channel)
            if not self._is_watching:
                self._is_watching = True
                self._tasks.start("watch full", self._watch())

    def _watch(self) -> Work[None]:
        space, clock = self.space, self._tasks.clock
        while self.sizes:
            began_at = clock()
            for channel in list(self.sizes):
                with suppress(TidelogError):
                    yield from space.weigh(channel, self.sizes[channel])
                if not space.refusal(channel, self.sizes[channel], 0):
                    del self.sizes[channel]
                    self.on_change(channel, False)
                yield None
            yield Wait("time", clock() + _LOOK_S + 10 * (clock() - began_at))
        self._is_watching = False

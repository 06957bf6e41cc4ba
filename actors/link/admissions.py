"""Decides applications to join in a thread, because each is a write to the settings file.

All that have gathered meanwhile share the next write, so a fleet can be switched on at once.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from ...model.admission import Application, Inviter
from ...model.errors import InvalidConfigError, NodeUnavailableError, TidelogError
from ...model.grants import Peer
from ...transport.directory.invitations import redeem
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.client import Failure
from ...transport.messages.joining import Joined
from .core import Link

_MOST_AT_ONCE = 200
_LOOK_S = 0.01
_UNSAVED = "the inviter cannot change its settings file. See `tidelog status` there."


class Admissions:
    def __init__(self, directory: NodeDirectory, inviter: Inviter) -> None:
        self._directory, self._inviter = directory, inviter
        self._thread = ThreadPoolExecutor(1, "admissions")
        self._deciding: Future[dict[int, Peer | TidelogError]] | None = None

    def tend(self, link: Link, now: float) -> float:
        """Returns when to call again."""
        if self._deciding and self._deciding.done():
            outcomes, self._deciding = self._deciding.result(), None
            for connection, outcome in outcomes.items():
                if isinstance(outcome, Peer):
                    link.decided(connection, Joined(self._inviter.name, outcome))
                else:
                    link.decided(connection, Failure.of(outcome))
        if link.applications and not self._deciding:
            waiting = islice(link.applications.items(), _MOST_AT_ONCE)
            applications = {connection: own for connection, (_, own) in waiting}
            self._deciding = self._thread.submit(self._decide, applications)
        return now + _LOOK_S if self._deciding else float("inf")

    def _decide(self, applications: dict[int, Application]) -> dict[int, Peer | TidelogError]:
        try:
            outcomes = redeem(self._directory, self._inviter, list(applications.values()))
        except InvalidConfigError:
            return dict.fromkeys(applications, NodeUnavailableError(_UNSAVED))
        return dict(zip(applications, outcomes))

"""Decides when an edit of the settings file counts for the writer.

Half of a file can be valid, and lack the very line that spares a channel. So where there are
policies, an edit counts once it has stood for a moment, and nothing is removed meanwhile.
"""

from collections.abc import Callable

from ...model.errors import InvalidConfigError
from ...model.grants import Roster

Look = Callable[[bool], Roster | InvalidConfigError]
"""Gives the same object until the file changes. It is told whether to try a bad file again."""

_LOOK_S, _STEADY_S, _RETRY_S = 0.02, 0.1, 1.0


class Rostering:
    def __init__(self, look: Look) -> None:
        self._look = look
        self.roster: Roster | None = None
        self.problem: InvalidConfigError | None = None
        self._seen: Roster | None = None
        self._look_at = self._retry_at = self._steady_at = 0.0

    @property
    def is_settled(self) -> bool:
        return self.roster is not None and (self.problem is not None or self._seen is self.roster)

    def inherit(self, roster: Roster) -> None:
        if self.roster is None:
            self.roster = roster

    def update(self, now_s: float, is_asked: bool) -> None:
        """`is_asked` by someone who expects the latest edit to count."""
        if now_s < self._look_at and not is_asked:
            return
        found, self._look_at = self._look(now_s >= self._retry_at), now_s + _LOOK_S
        if now_s >= self._retry_at:
            self._retry_at = now_s + _RETRY_S
        if not isinstance(found, Roster):
            self.problem = found
            return
        if found is not self._seen:
            self._seen, self._steady_at = found, now_s + _STEADY_S
        is_harmless = self.roster is None or not (found.policies or self.roster.policies)
        if is_harmless or now_s >= self._steady_at:
            self.roster = found
        self.problem = None

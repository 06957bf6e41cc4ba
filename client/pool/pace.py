"""When a pool saves its ledger, which costs a sync.

A try counts after a crash only if it was saved before it began, or at least before the crash. So
every try is saved first, except an event's first in a pool that has just saved. No more than
`_MOST_UNSAVED` calls pass in that way, and a pool that follows a crash saves as many one by one.
So an event that kills a busy pool at once gets one try that does not count, and the next does.
"""

_INTERVAL_S = 0.1
_SLOW_SHARE = 4
"""On a slow disk or link, the interval is this many times what a save took."""
_AFTER_FAILURE_S = 1.0
_FIRST_CALLS = 20
_MOST_UNSAVED = 500


class Pace:
    def __init__(self, follows_crash: bool) -> None:
        self._careful_calls = _FIRST_CALLS + (_MOST_UNSAVED if follows_crash else 0)
        self._unsaved_calls = 0
        self._due_at = self._resume_at = float("-inf")

    @property
    def is_exact(self) -> bool:
        """Whether the next call will be saved first, come what may."""
        return self._careful_calls > 0

    def is_due(self, now: float) -> bool:
        return now >= self._due_at

    def must_save_before(self, calls: int, is_retry: bool, now: float) -> bool:
        is_careful, self._careful_calls = self.is_exact, self._careful_calls - calls
        self._unsaved_calls += calls
        return now >= self._resume_at and (
            is_careful or is_retry or self._unsaved_calls > _MOST_UNSAVED or self.is_due(now)
        )

    def on_call_ended(self, was_retry: bool) -> None:
        """The next pool takes the ledger's word for these, so it must not go on blaming them."""
        if self.is_exact or was_retry:
            self._due_at = self._resume_at

    def on_saved(self, began_at: float, now: float) -> None:
        self._unsaved_calls = 0
        self._due_at = now + max(_INTERVAL_S, _SLOW_SHARE * (now - began_at))

    def on_failed(self, now: float) -> None:
        """A node that cannot write does not stop the work."""
        self._due_at = self._resume_at = now + _AFTER_FAILURE_S

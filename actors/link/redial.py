"""How long a node waits before it dials a peer again."""

from collections.abc import Callable

_FIRST_S, _EAGER_S, _PATIENT_S = 0.05, 0.5, 5.0
_EAGER_ATTEMPTS = 120
_GROWTH = 4
_JITTER = 0.2
"""A fleet that lost its hub at one moment must not return at one moment."""


class Redial:
    def __init__(self, random: Callable[[], float]) -> None:
        self._random = random
        self.failures = 0
        self.at = 0.0
        self._urged_at = float("-inf")

    def worked(self) -> None:
        self.failures = 0

    def failed(self, ping_s: float, now: float) -> None:
        """Where pings are rare, bytes are dear, and tries soon become as rare."""
        self.failures += 1
        if ping_s > _PATIENT_S:
            pause_s = min(_FIRST_S * _GROWTH ** min(self.failures - 1, 20), ping_s)
        elif self.failures < _EAGER_ATTEMPTS:
            pause_s = min(_FIRST_S * self.failures, _EAGER_S)
        else:
            pause_s = _PATIENT_S
        self.at = now + pause_s * (1 - _JITTER * self._random())

    def urge(self, now: float) -> None:
        """Something waits that should not. A flood of that brings one try every few seconds."""
        if now >= self._urged_at:
            self._urged_at = max(now, self._urged_at + _PATIENT_S)
        self.at, self.failures = min(self.at, self._urged_at), min(self.failures, 4)

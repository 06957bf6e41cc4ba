"""The limit on open files, which is also the limit on connections."""

import resource
from contextlib import suppress

_ENOUGH = 65_536
_MACOS_MOST = 10_240
"""macOS calls its hard limit infinite, and may still refuse more than this."""


def raise_limit() -> int:
    """Raises this process's soft limit as far as it may, and returns it. Children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _ENOUGH
    for wanted in (_ENOUGH, _MACOS_MOST) if hard == resource.RLIM_INFINITY else (hard,):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft

"""Processes whose parent has ended. Linux hands them to an ancestor, which must collect them.

In a container that ancestor is the first process, whatever it is, and each orphan that it does not
collect stays in the table of processes for ever.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Those among this process's descendants now come to it, and go no further up."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_orphans(poll_own: Callable[[], object]) -> None:
    """Call it from the thread that starts children. `poll_own` keeps their statuses for it."""
    if sys.platform == "linux":
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                poll_own()
                with suppress(ChildProcessError):
                    os.waitpid(ended.si_pid, 0)

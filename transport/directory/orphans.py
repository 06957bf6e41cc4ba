"""Processes whose parent has ended. Linux hands them to an ancestor, which must collect them.

In a container that ancestor is the first process, whatever it is, and each orphan that it does not
collect stays in the table of processes for ever.
"""

import ctypes
import multiprocessing
import os
import sys
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Those among this process's descendants now come to it, and go no further up."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_orphans() -> None:
    """Call it from the thread that starts children, all of them through `multiprocessing`."""
    if sys.platform == "linux":
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                multiprocessing.active_children()  # Takes, and keeps, the status of one of its own.
                with suppress(ChildProcessError):
                    os.waitpid(ended.si_pid, 0)

"""What a pool is asked to do. It crosses from the caller to its own child, and nowhere else."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...model.errors import InvalidConfigError
from ...model.event import Event
from ...model.filter import Filter
from ...transport.sockets.targets import Target
from ..flows import Duration, Flows, seconds
from ..reading import Types, make_filter

Handler = Callable[[Event], object]


@dataclass(frozen=True, slots=True)
class Code:
    pickled: bytes
    path: Sequence[str]
    raw: bool


@dataclass(frozen=True, slots=True)
class Job:
    target: Target
    timeout_s: float
    filter: Filter
    consumer: str
    code: Code
    processes: int
    attempts: int
    backoff_s: float
    caller_pid: int


def make_job(
    self: Flows,
    channel: str,
    handler: Handler,
    *,
    consumer: str,
    type: Types = None,
    subject: str | None = None,
    processes: int | None = None,
    attempts: int = 5,
    backoff: Duration = 1.0,
    raw: bool = False,
) -> Job:
    """Calls `handler` with each event, at least once, in a pool of processes.

    Events of one subject are handled in order, one at a time. A handler that raises, or whose
    process dies, is tried again after `backoff`, doubling each time; after `attempts`, the event
    goes to the channel `dead.CONSUMER`. It runs until it is interrupted, or the client is closed.
    """
    import cloudpickle

    processes = (os.cpu_count() or 1) if processes is None else processes
    for name, count in (("processes", processes), ("attempts", attempts)):
        if not isinstance(count, int) or count < 1:
            raise InvalidConfigError(f"{name}: {count!r} is not a positive count.")
    if not callable(handler):
        raise InvalidConfigError(f"handler: {handler!r:.80} is not a function.")
    try:
        code = Code(cloudpickle.dumps(handler), list(map(os.path.abspath, sys.path)), raw)
    except Exception as error:
        raise InvalidConfigError(
            f"handler: it cannot be sent to another process ({error}). "
            "Open locks, sockets and clients inside the handler, not around it."
        ) from None
    filter, backoff_s = make_filter(channel, type, subject), seconds("backoff", backoff)
    timeout_s = self.conversation.timeout_s
    return Job(
        self.target, timeout_s, filter, consumer, code, processes, attempts, backoff_s, os.getpid()
    )

"""What a pool is asked to do. It crosses from the caller to its own child, and nowhere else."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ...model.consumers import check_consumer_name
from ...model.errors import InvalidConfigError
from ...model.event import Data, Event
from ...model.filter import Filter
from ...transport.sockets.targets import Target
from ..flows import Duration, Flows, seconds
from ..models import Model, converter_for
from ..period import Moment
from ..reading import Channels, Types, make_filter, make_start

Handler: TypeAlias = Callable[[Event[Data]], object] | Callable[[list[Event[Data]]], object]
"""It takes a list if there is a `batch`."""


@dataclass(frozen=True, slots=True)
class Handling:
    """The handler, and the form in which it takes events."""

    handler: Callable[[Any], object]
    model: Model[Any]
    raw: bool
    takes_list: bool


@dataclass(frozen=True, slots=True)
class Code:
    """A `Handling` on its way to another process."""

    pickled: bytes
    path: Sequence[str]


@dataclass(frozen=True, slots=True)
class Job:
    target: Target
    timeout_s: float
    filter: Filter
    consumer: str
    start: dict[str, Any]
    """Where a new consumer starts, as `subscribe` takes it."""
    code: Code | Handling
    """The second runs in the caller."""
    workers: int
    batch: int
    attempts: int
    backoff_s: float
    job_timeout_s: float | None
    grace_s: float
    drain: bool
    caller_pid: int


def make_job(
    self: Flows,
    channel: Channels,
    handler: Handler[Data],
    *,
    consumer: str,
    type: Types = None,
    subject: str | None = None,
    after: str | None = None,
    since: Moment | None = None,
    last: int | None = None,
    model: Model[Data] = None,
    raw: bool = False,
    processes: int | None = None,
    batch: int | None = None,
    attempts: int = 5,
    backoff: Duration = 1.0,
    job_timeout: Duration | None = None,
    grace: Duration = 30.0,
    drain: bool = False,
) -> Job:
    """Calls `handler` with each event, at least once, in a pool of processes.

    Events of one subject are handled in order, one at a time. A handler that raises, dies or
    outlasts `job_timeout` is tried again after `backoff`, doubling each time. After `attempts`,
    the event goes to the channel `dead.CONSUMER`. So does, at once, one that has expired or does
    not fit `model`. A new consumer starts at the oldest event, or at `after`, `since` or `last`.

    With `batch`, the handler takes a list of up to that many events. With `processes=0` it runs
    in the caller. The pool works until it is interrupted or the client is closed, and running
    handlers then have `grace` to finish. With `drain` it also returns once no event waits.
    """
    processes = (os.cpu_count() or 1) if processes is None else processes
    _check_count("processes", processes, 0)
    _check_count("attempts", attempts, 1)
    _check_count("batch", 1 if batch is None else batch, 1)
    if not callable(handler):
        raise InvalidConfigError(f"handler: {handler!r:.80} is not a function.")
    check_consumer_name(consumer)
    filter = make_filter(channel, type, subject)
    make_start(filter, after, since, last, None)
    converter_for(model, raw)
    job_timeout_s = None if job_timeout is None else seconds("job_timeout", job_timeout)
    if job_timeout_s == 0:
        raise InvalidConfigError("job_timeout: 0 would end every try. For no limit, leave it out.")
    handling = Handling(handler, model, raw, takes_list=batch is not None)
    return Job(
        target=self.target,
        timeout_s=self.conversation.timeout_s,
        filter=filter,
        consumer=consumer,
        start={"after": after, "since": since, "last": last},
        code=_pickled(handling) if processes else handling,
        workers=processes or 1,
        batch=batch or 1,
        attempts=attempts,
        backoff_s=seconds("backoff", backoff),
        job_timeout_s=job_timeout_s,
        grace_s=seconds("grace", grace),
        drain=drain,
        caller_pid=os.getpid(),
    )


def _check_count(name: str, count: object, least: int) -> None:
    if type(count) is not int or count < least:
        raise InvalidConfigError(f"{name}: {count!r} is not a count of {least} or more.")


def _pickled(handling: Handling) -> Code:
    from .pickling import dumps

    try:
        return Code(dumps(handling), list(map(os.path.abspath, sys.path)))
    except Exception as error:
        raise InvalidConfigError(
            f"handler: it cannot be sent to another process ({error}). Open locks, sockets and "
            "files inside the handler, not around it, or run it in the caller with processes=0."
        ) from None

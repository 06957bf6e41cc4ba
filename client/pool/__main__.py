"""A pool's own process: it stands by until the consumer is free, and then works."""

import logging
import os
import pickle
import signal
import sys
import time

import msgspec

from ...model.errors import TidelogError
from ...transport.directory.orphans import adopt_orphans, reap_orphans
from ...transport.directory.titles import set_title
from ...transport.messages.client import Failure
from ..driver import Driver
from ..flows import Flows
from ..reading import Reading
from .dispatcher import Dispatcher, log
from .job import Job
from .lease import Lease

_STANDBY_TICK_S = 0.05
_CALL_TIMEOUT_S = 1.0
"""Once at work, the pool tries again by itself, and must not be deaf for long meanwhile."""


def main() -> None:
    # Ctrl-C reaches the whole group. The caller passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.set_inheritable(report := int(sys.argv[1]), False)
    job: Job = pickle.load(sys.stdin.buffer)
    set_title(f"tidelog-pool {job.consumer}")
    adopt_orphans()  # Or what handlers leave behind would go to a caller that is process 1.
    logging.basicConfig(format=f"{job.consumer}: %(message)s", level=logging.INFO)
    try:
        _work(job)
    except TidelogError as error:
        os.write(report, msgspec.json.encode(Failure.of(error)) + b"\n")


def _work(job: Job) -> None:
    flows, driver, filter = Flows(job.target, job.timeout_s), Driver(job.target), job.filter

    def subscribe() -> Reading:
        return driver.run(
            flows.subscribe(
                filter.channel,
                type=filter.types,
                subject=filter.subject,
                consumer=job.consumer,
                raw=True,
            )
        )

    def is_stopping() -> bool:
        return bool(signals) or os.getppid() != job.caller_pid

    subscribe()  # Creates the consumer, or shows that the job is wrong.
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    flows.conversation.timeout_s = _CALL_TIMEOUT_S
    lease, is_waiting = Lease(driver, job.consumer), False
    try:
        while not is_stopping():
            if lease.keep():
                is_waiting = False
                try:
                    Dispatcher(job, driver, subscribe(), lease).run(is_stopping)
                except TidelogError as error:
                    if not error.retryable:
                        raise
            elif not is_waiting:
                is_waiting = True
                log.info("another pool has this consumer; standing by")
            reap_orphans()
            time.sleep(_STANDBY_TICK_S)
    finally:
        lease.release()


if __name__ == "__main__":
    main()

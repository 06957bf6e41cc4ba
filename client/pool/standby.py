"""A pool's life: it stands by until the consumer is free, and then works."""

import time
from contextlib import closing
from typing import Any

from ..driver import Driver
from ..flows import Flows
from ..reading import Reading
from .dispatcher import Dispatcher, Host
from .job import Job
from .lease import Lease, for_now
from .logs import log

_STANDBY_TICK_S = 0.05
_CALL_TIMEOUT_S = 1.0
"""Once at work, the pool tries again by itself, and must not be deaf for long meanwhile."""


class Pool:
    def __init__(self, job: Job) -> None:
        """Creates the consumer, or raises what is wrong with the job."""
        self._job, self._driver = job, Driver(job.target)
        self._flows = Flows(job.target, job.timeout_s)
        try:
            self._subscribe(**job.start)
        except BaseException:
            self._driver.close()
            raise
        self._flows.conversation.timeout_s = _CALL_TIMEOUT_S

    def run(self, host: Host) -> None:
        job, driver = self._job, self._driver
        lease, is_waiting = Lease(driver, job.consumer), False
        with closing(driver):
            try:
                while not host.is_stopping():
                    if lease.keep():
                        is_waiting = False
                        with for_now():
                            reading = self._subscribe()
                            if Dispatcher(job, host, driver, self._flows, reading, lease).run():
                                return
                    elif not is_waiting:
                        is_waiting = True
                        log.warning("another pool has this consumer; standing by")
                    host.tidy()
                    time.sleep(0 if host.is_stopping() else _STANDBY_TICK_S)
            finally:
                lease.release()

    def _subscribe(self, **start: Any) -> Reading:
        filter = self._job.filter
        opening = self._flows.subscribe(
            filter.channel,
            type=filter.types,
            subject=filter.subject,
            consumer=self._job.consumer,
            raw=True,
            **start,
        )
        return self._driver.run(opening)

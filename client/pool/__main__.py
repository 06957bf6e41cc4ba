"""A pool's own process."""

import multiprocessing
import os
import pickle
import signal
import sys
from functools import partial

import msgspec

from ...model.errors import TidelogError
from ...transport.directory.orphans import adopt_orphans, reap_orphans
from ...transport.directory.titles import set_title
from ...transport.messages.client import Failure
from .dispatcher import Host
from .job import Code, Job
from .logs import log_to_stderr
from .standby import Pool
from .worker import WorkerProcess


def main() -> None:
    # Ctrl-C reaches the whole group. The caller passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.set_inheritable(report := int(sys.argv[1]), False)
    job: Job = pickle.load(sys.stdin.buffer)
    set_title(f"tidelog-pool {job.consumer}")
    adopt_orphans()  # Or what handlers leave behind would go to a caller that is process 1.
    log_to_stderr(job.consumer)
    try:
        _work(job)
    except TidelogError as error:
        os.write(report, msgspec.json.encode(Failure.of(error)) + b"\n")


def _work(job: Job) -> None:
    def is_stopping() -> bool:
        return bool(signals) or os.getppid() != job.caller_pid

    assert isinstance(job.code, Code)
    pool = Pool(job)
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    reap = partial(reap_orphans, multiprocessing.active_children)
    pool.run(Host(partial(WorkerProcess, job.code), is_stopping, reap))


if __name__ == "__main__":
    main()

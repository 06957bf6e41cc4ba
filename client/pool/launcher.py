"""Runs a pool for its caller.

One with processes starts in a new interpreter, because `spawn` here would run the caller's script.
"""

import pickle
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

import msgspec

from ...model.errors import NodeUnavailableError
from ...transport.directory.launch import report_pipe
from ...transport.messages.client import Failure
from ..flows import Flows
from .job import Handling, Job


class PoolProcess:
    def __init__(self, job: Job) -> None:
        readable, writable = report_pipe()
        self._report = open(readable, "rb")  # noqa: SIM115
        with open(writable, "wb"):
            command = [sys.executable, "-P", "-m", str(__package__), str(writable)]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Until it is ready.
            try:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, pass_fds=[writable]
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as orders:
            pickle.dump(job, orders)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def has_ended(self, wait_s: float) -> bool:
        """Raises what ended the pool, unless it was told to stop."""
        try:
            status = self._process.wait(wait_s)
        except subprocess.TimeoutExpired:
            return False
        if select.select([self._report], [], [], 0)[0] and (line := self._report.readline()):
            raise msgspec.json.decode(line, type=Failure).error()
        if status:
            raise NodeUnavailableError(f"the pool ended with status {status}. Start it again.")
        return True

    def stop(self) -> None:
        try:
            self._process.terminate()
            self._process.wait()
        finally:
            self._process.kill()  # After a second Ctrl-C.
            self._report.close()


@contextmanager
def _stopping_at_sigterm(flows: Flows) -> Iterator[Callable[[], bool]]:
    """Yields whether to stop. A program that SIGTERM would have killed exits after the grace."""
    signals: list[int] = []
    is_ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    )

    def on_signal(number: int, _: object) -> None:
        signals.append(number)

    if is_ours:
        signal.signal(signal.SIGTERM, on_signal)
    try:
        yield lambda: bool(signals) or flows.conversation.closed
    finally:
        if is_ours and signal.getsignal(signal.SIGTERM) is on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if signals:
        raise SystemExit(0)


def run_pool(job: Job, flows: Flows) -> None:
    with _stopping_at_sigterm(flows) as is_stopping:
        if isinstance(job.code, Handling):
            from .in_caller import run_in_caller

            run_in_caller(job, job.code, is_stopping)
            return
        with PoolProcess(job) as pool:
            while not (is_stopping() or pool.has_ended(0.1)):
                pass


async def run_pool_async(job: Job, flows: Flows) -> None:
    import asyncio

    with _stopping_at_sigterm(flows) as is_stopping:
        if isinstance(job.code, Handling):
            from .in_caller import run_on_loop

            await run_on_loop(job, job.code, is_stopping)
            return
        pool = PoolProcess(job)
        try:
            while not (is_stopping() or pool.has_ended(0)):
                await asyncio.sleep(0.1)
        finally:
            await asyncio.to_thread(pool.stop)

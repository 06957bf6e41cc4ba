"""Starts a pool in a new interpreter, because `spawn` in this one would run the caller's script."""

import os
import pickle
import select
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Self

import msgspec

from ...model.errors import NodeUnavailableError
from ...transport.messages.client import Failure
from ..flows import Flows
from .job import Job


class PoolProcess:
    def __init__(self, job: Job) -> None:
        readable, writable = os.pipe()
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


def run_pool(job: Job, flows: Flows) -> None:
    with PoolProcess(job) as pool:
        while not (flows.conversation.closed or pool.has_ended(0.1)):
            pass


async def run_pool_async(job: Job, flows: Flows) -> None:
    import asyncio

    pool = PoolProcess(job)
    try:
        while not (flows.conversation.closed or pool.has_ended(0)):
            await asyncio.sleep(0.1)
    finally:
        await asyncio.to_thread(pool.stop)

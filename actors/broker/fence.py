"""Writes the fence off the broker's loop, because the disk may be what is stalled."""

import queue
import threading
from contextlib import suppress

import zmq

from ...journal.disk import Disk, File
from ...journal.mark_and_fence import FENCE, encode_fence
from ...transport.messages.envelope import encode
from ...transport.messages.internal.writer import Fenced
from ...transport.sockets import zeromq

ENDPOINT = "inproc://fence"


def write_fence(disk: Disk, group: int) -> File | None:
    """Once this returns the file, no crash of a process undoes the fence. Sync and close it."""
    try:
        file = disk.open(FENCE, "write")
    except OSError:
        return None
    try:
        file.write(0, encode_fence(group))
    except OSError:
        file.close()
        return None
    return file


class FenceWriter:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._groups: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._written: queue.SimpleQueue[File] = queue.SimpleQueue()
        # One thread writes, so an old fence never lands on a newer one. Another syncs, so a
        # stalled sync does not hold up the next write.
        for work in (self._write, self._sync):
            threading.Thread(target=work, name="fence", daemon=True).start()

    def fence(self, group: int) -> None:
        self._groups.put(group)

    def _write(self) -> None:
        broker = zeromq.context().socket(zmq.DEALER)
        broker.connect(ENDPOINT)
        while True:
            group = self._groups.get()
            file = write_fence(self._disk, group)
            broker.send(encode(0, Fenced(group, file is not None)))
            if file:
                self._written.put(file)

    def _sync(self) -> None:
        while True:
            file = self._written.get()
            with suppress(OSError):
                file.sync()
            file.close()

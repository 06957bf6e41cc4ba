"""A TCP relay on loopback that stands for one link, and can be closed, silent or slow."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ...model.settings import join_address, split_address

_CHUNK_BYTES = 1 << 16
_PACKET_BYTES = 1400
_TICK_S = 0.2


class Proxy:
    def __init__(
        self, destination: Callable[[], str | None], tap: Callable[[bytes], object] = len
    ) -> None:
        """`destination` is asked for each connection, as a restarted node has a new port. `tap` is
        shown all that passes, in either direction, and may take its time."""
        self._destination, self._tap = destination, tap
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(_TICK_S)
        self.address = join_address(*self._listener.getsockname())
        self._lock = threading.Lock()
        self._ends: set[socket.socket] = set()
        self._is_refusing = self._is_stopped = False
        self._bytes_per_s: float | None = None
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Ends every connection, and each new one at once."""
        self._refuse()
        try:
            yield
        finally:
            self._is_refusing = False

    @contextmanager
    def silent(self) -> Iterator[None]:
        """Holds back every byte and every hang-up, to be delivered late."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    @contextmanager
    def slow(self, bytes_per_s: float) -> Iterator[None]:
        """Each way. What waits piles up in the sockets' buffers, as it does in a modem's."""
        self._bytes_per_s = bytes_per_s
        try:
            yield
        finally:
            self._bytes_per_s = None

    def stop(self) -> None:
        self._is_stopped = True
        self._refuse()

    def _refuse(self) -> None:
        with self._lock:
            self._is_refusing = True
            _hang_up(*self._ends)

    def _accept(self) -> None:
        with self._listener:
            while not self._is_stopped:
                with suppress(TimeoutError, ConnectionError):
                    near, _ = self._listener.accept()
                    threading.Thread(target=self._relay, args=(near,), daemon=True).start()

    def _relay(self, near: socket.socket) -> None:
        with near, suppress(OSError):
            if address := self._destination():
                with socket.create_connection(split_address(address)) as far:
                    self._join(near, far)

    def _join(self, near: socket.socket, far: socket.socket) -> None:
        with self._lock:
            if self._is_refusing:
                return
            self._ends |= {near, far}
        back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
        back.start()
        self._pump(near, far)
        back.join()
        with self._lock:
            self._ends -= {near, far}

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while chunk := source.recv(_CHUNK_BYTES):
                self._tap(chunk)
                for packet in self._paced(chunk):
                    self._flowing.wait()
                    sink.sendall(packet)
        self._flowing.wait()
        _hang_up(source, sink)

    def _paced(self, chunk: bytes) -> Iterator[bytes]:
        while chunk and (bytes_per_s := self._bytes_per_s):
            packet, chunk = chunk[:_PACKET_BYTES], chunk[_PACKET_BYTES:]
            time.sleep(len(packet) / bytes_per_s)
            yield packet
        if chunk:
            yield chunk


def _hang_up(*ends: socket.socket) -> None:
    # Unlike `close`, this wakes a thread that is blocked on the socket.
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

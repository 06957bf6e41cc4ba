"""A thin link on loopback, with a modem's buffers: it takes all at once, and passes it slowly."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from tidelog.tools.common.proxy import Proxy

_PACKET_BYTES, _QUICK_BYTES = 1400, 1 << 16


class Relay(Proxy):
    """Its attributes may be changed at any time."""

    def __init__(self, node, rate=float("inf"), delay_s=0.0, cut_after=float("inf")):
        self.rate, self.delay_s = rate, delay_s
        """Each way, in bytes a second."""
        self.cut_after = cut_after
        """A connection ends when this many bytes have passed one way, and loses the rest."""
        self.log = []
        """When each chunk was taken from either side, and its size."""
        self.connections = 0
        self._forgotten = set()
        super().__init__(lambda: node.address)

    @property
    def taken(self):
        """TCP payload, both ways, whether it arrived or not."""
        return sum(size for _, size in self.log.copy())

    def cut(self):
        """Both sides hear of it, and may dial again at once."""
        with self.closed():
            pass

    def forget(self):
        """As a NAT does: the open connections pass nothing more, and no one hears of it."""
        with self._lock:
            self._forgotten |= self._ends

    def _join(self, near, far):
        with self._lock:
            self.connections += 1
        super()._join(near, far)

    def _pump(self, source, sink):
        buffer = SimpleQueue()
        drain = threading.Thread(target=self._drain, args=(buffer, source, sink), daemon=True)
        drain.start()
        with suppress(OSError):
            while chunk := source.recv(_QUICK_BYTES):
                self.log.append((now := time.monotonic(), len(chunk)))
                buffer.put((now, chunk))
        buffer.put(None)
        drain.join()

    def _drain(self, buffer, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            passed = 0
            for packet in self._pace(buffer):
                if passed >= self.cut_after:
                    break
                self._flowing.wait()
                if sink not in self._forgotten:
                    sink.sendall(packet)
                    passed += len(packet)
        for end in () if sink in self._forgotten else (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _pace(self, buffer):
        free_at = 0.0
        for taken_at, chunk in iter(buffer.get, None):
            size = _PACKET_BYTES if self.rate < float("inf") else _QUICK_BYTES
            for packet in (chunk[start : start + size] for start in range(0, len(chunk), size)):
                free_at = max(free_at, taken_at) + len(packet) / self.rate
                time.sleep(max(0.0, free_at + self.delay_s - time.monotonic()))
                yield packet

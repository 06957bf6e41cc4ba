"""Where audit records go: a bounded ring, and from there to rotated files, off the loop.

They cannot live in the journal, which is unwritable just when they matter. While the disk is
stalled or full they wait in the ring; what falls off its end unwritten is counted.
"""

import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from ...model.audit import AuditRecord
from ...model.units import format_time, to_the_second
from ...transport.directory.audit_file import append_rotating, audit_line

_RING_RECORDS = 2000
_RETRY_S = 1.0


class AuditLog:
    def __init__(self, audit_file: Path, log_file: Path | None) -> None:
        """Each record is also a readable line in `log_file`, or else on standard error."""
        self._audit_file, self._log_file = audit_file, log_file
        self._ring: deque[str] = deque(maxlen=_RING_RECORDS)
        self._readable: deque[str] = deque(maxlen=_RING_RECORDS)
        self._changed = threading.Condition()
        self._closing = False
        self.dropped = 0
        self._thread = threading.Thread(target=self._copy, name="audit", daemon=True)
        self._thread.start()

    def add(self, record: AuditRecord, is_printed: bool = False) -> None:
        """`is_printed` says that the terminal will hear of it another way."""
        now = format_time(time.time())
        readable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in record.message)
        with self._changed:
            self.dropped += len(self._ring) == _RING_RECORDS
            self._ring.append(audit_line(record))
            if self._log_file or not is_printed:
                self._readable.append(f"{to_the_second(now)} {record.kind}: {readable}\n")
            self._changed.notify()

    def unwritten(self) -> list[str]:
        with self._changed:
            return list(self._ring)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(2)

    def _copy(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ring or self._closing)
                lines, readable, closing = list(self._ring), "".join(self._readable), self._closing
                self._readable.clear()
            written = self._write(lines)
            self._log(readable)
            with self._changed:
                for line in lines if written else ():
                    if self._ring and self._ring[0] is line:
                        self._ring.popleft()
                if closing:
                    return
                if not written:
                    self._changed.wait(_RETRY_S)

    def _write(self, lines: list[str]) -> bool:
        try:
            append_rotating(self._audit_file, "".join(f"{line}\n" for line in lines))
        except OSError:
            return False
        return True

    def _log(self, text: str) -> None:
        with suppress(OSError):
            if self._log_file:
                append_rotating(self._log_file, text)
            else:
                os.write(sys.stderr.fileno(), text.encode(errors="replace"))

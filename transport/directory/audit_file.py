"""The audit's lines and files. The supervisor appends to them, and so do commands that edit."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from ...model.audit import AuditRecord
from ...model.limits import MIB
from ...model.units import format_time

_FILE_BYTES = 4 * MIB


def audit_line(record: AuditRecord) -> str:
    fields = {"time": format_time(time.time()), "kind": record.kind, "message": record.message}
    return msgspec.json.encode(fields | record.details).decode()


def append_rotating(path: Path, text: str) -> None:
    """Appends all of `text` or none. A full file moves to `NAME.1`, in place of the one before."""
    with suppress(FileNotFoundError):
        if path.stat().st_size >= _FILE_BYTES:
            path.replace(f"{path}.1")
    with open(path, "ab", buffering=0) as file:
        size, data = file.seek(0, os.SEEK_END), text.encode(errors="replace")
        if file.write(data) != len(data):
            file.truncate(size)
            raise OSError("the disk is full")

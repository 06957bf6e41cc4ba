"""What a bridge remembers of its session at the broker, so that it can tell what was lost."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from ...model.units import counted
from ...transport.directory.layout import replace_file
from .member import Member
from .reporting import Reporter


class _Record(Struct):
    filters: list[str] = []
    dropped: int | None = None
    """The broker's count, when it was last heard."""


class Session:
    def __init__(self, member: Member, reporter: Reporter) -> None:
        self._directory, self._reporter = member.directory, reporter
        self._path = member.directory.path / "bridges" / f"{member.name}.json"
        self._record = _Record()

    def resume(self, is_present: bool) -> list[str]:
        """Returns the filters that the broker has."""
        with suppress(OSError, msgspec.DecodeError, UnicodeError), self._directory.as_owner():
            self._record = msgspec.json.decode(self._path.read_bytes(), type=_Record)
        if self._record.filters and not is_present:
            self._reporter.lose(
                "the broker lost the bridge's session, and with it any messages that waited. "
                "Turn on its persistence"
            )
            self.on_subscribed([])
        return self._record.filters

    def on_subscribed(self, filters: list[str]) -> None:
        self._save(_Record(filters, self._record.dropped))

    def on_dropped(self, count: int) -> None:
        before = count if self._record.dropped is None else self._record.dropped
        # A broker that has restarted counts from 0.
        if new := count - before if count >= before else count:
            self._reporter.lose(
                f"the broker dropped {counted(new, 'message')}, for this client or another. "
                "Raise its max_queued_messages"
            )
        self._save(_Record(self._record.filters, count))

    def on_overflow(self) -> None:
        self._reporter.lose(
            "the bridge dropped messages at QoS 0 while the node took none. Publish at QoS 1"
        )

    def _save(self, record: _Record) -> None:
        if record != self._record:
            self._record = record
            with suppress(OSError), self._directory.as_owner():  # A full disk must not stop it.
                self._path.parent.mkdir(0o700, exist_ok=True)
                replace_file(self._path, msgspec.json.encode(record))

"""Ids that make it safe to run an import again, and that never make a row vanish."""

import sqlite3
from hashlib import blake2b

import msgspec

from ...model.event import Event


class DerivedIds:
    """Each id is a digest of the file's name and of every row up to this one.

    What follows a row plays no part, so its id outlasts the file's growth and the mending of a
    later row. Content alone cannot tell a file that has grown from another that begins the same
    way, which is why the name counts.
    """

    def __init__(self, name: str) -> None:
        self._digest = blake2b(name.encode(errors="surrogateescape") + b"\0", digest_size=12)

    def next(self, row: bytes) -> str:
        self._digest.update(row)
        self._digest.update(b"\n")
        return self._digest.hexdigest()


class GivenIds:
    """The ids that rows have claimed, in a temporary database that spills to disk as it grows."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16384;"
            "CREATE TABLE ids (id, source, digest, line, PRIMARY KEY (id, source)) WITHOUT ROWID"
        )

    def claim(self, event: Event, line: int) -> None:
        """A `ValueError` if a different row has the id: the node would drop this as a duplicate."""
        about = event.type, event.subject, event.time, event.datacontenttype, event.extensions
        substance = msgspec.json.encode((about, event.data), order="sorted")
        digest = blake2b(msgspec.json.format(substance, indent=-1), digest_size=8).digest()
        execute, id, source = self._database.execute, event.id, event.source or ""
        try:
            claim = id, source, digest, line
            if execute("INSERT OR IGNORE INTO ids VALUES (?, ?, ?, ?)", claim).rowcount:
                return
            query = "SELECT digest, line FROM ids WHERE id = ? AND source = ?"
            first_digest, first_line = execute(query, (id, source)).fetchone()
        except sqlite3.Error as error:
            raise ValueError(f"ids cannot be checked: {error}. Make room in $TMPDIR.") from None
        if first_digest != digest:
            raise ValueError(
                f"id {id!r:.80} is also on line {first_line}, which is a different row, so this "
                "one would be dropped as a duplicate. Give each row an id of its own."
            )

    def close(self) -> None:
        self._database.close()

"""Notices edits to the settings file. A bad edit leaves the last good roster in force."""

from contextlib import suppress

from ..model.errors import InvalidConfigError
from ..model.grants import Roster
from ..transport.directory.config import reload_roster
from ..transport.directory.layout import NodeDirectory


class RosterFile:
    def __init__(self, directory: NodeDirectory) -> None:
        self._directory = directory
        self._stamp: object = self
        self.roster = Roster()
        self.problem: str | None = None

    def changed(self, is_retry_due: bool) -> bool:
        """Reading can fail through no fault of the file, as when descriptors run out."""
        stamp = None
        with suppress(OSError):
            stat = self._directory.config_file.stat()
            stamp = stat.st_ino, stat.st_mtime_ns, stat.st_size
        if stamp == self._stamp and not (self.problem and is_retry_due):
            return False
        self._stamp = stamp
        try:
            self.roster, self.problem = reload_roster(self._directory), None
        except InvalidConfigError as error:
            self.problem = str(error)
        return self.problem is None

    def look(self, is_retry_due: bool) -> Roster | InvalidConfigError:
        self.changed(is_retry_due)
        return InvalidConfigError(self.problem) if self.problem else self.roster

"""Root works in another user's directory as that user.

So whatever it creates there is that user's, and the kernel keeps it from following their links to
anything that they could not change themselves. Nothing is ever handed over with `chown`.

That user may be unable to read this installation, so import what is needed beforehand.
"""

import os
import pwd
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from ...model.errors import InvalidConfigError

_ROOT = 0
_switching = threading.RLock()
"""A process has one identity for all of its threads."""


class Owner:
    """Inside `with`, which may be nested and repeated, this process acts as the owner."""

    def __init__(self, path: Path, uid: int, gid: int) -> None:
        self._path, self._uid = path, uid
        self.name, self._gid, self._groups = f"user {uid}", gid, [gid]
        with suppress(KeyError):  # A container's users often have only numbers.
            user = pwd.getpwuid(uid)
            self.name, self._gid = user.pw_name, user.pw_gid
            self._groups = os.getgrouplist(user.pw_name, user.pw_gid)
        self._undo: list[ExitStack] = []

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """None unless this process is root's, and the directory is someone else's."""
        if os.getuid() != _ROOT or not os.path.exists(path) or _holds_a_node_of_root(path):
            return None
        for found in (path.stat(), path.lstat()):  # Whoever owns a link chooses where it leads.
            if found.st_uid != _ROOT:
                return cls(path, found.st_uid, found.st_gid)
        return None

    def __enter__(self) -> None:
        with ExitStack() as undo:
            undo.enter_context(_switching)
            if os.geteuid() == _ROOT:
                undo.callback(os.setgroups, os.getgroups())
                undo.callback(os.setegid, os.getegid())
                undo.callback(os.seteuid, _ROOT)
                os.setgroups(self._groups)
                os.setegid(self._gid)
                os.seteuid(self._uid)
            self._undo.append(undo.pop_all())

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._undo.pop().close()
        if isinstance(error, PermissionError):
            raise InvalidConfigError(
                f"dir: root works in {self._path} as its owner, {self.name}, who cannot use "
                f"{error.filename or 'a file there'}. See whose it is, and whether it is a link."
            ) from None

    def become(self) -> None:
        """For good."""
        os.setgroups(self._groups)
        os.setgid(self._gid)
        os.setuid(self._uid)


def _holds_a_node_of_root(path: Path) -> bool:
    """Release 1 let root keep a node in anyone's folder, whose owner cannot open its files."""
    try:
        return all((path / name).lstat().st_uid == _ROOT for name in ("journal", "run"))
    except OSError:
        return False

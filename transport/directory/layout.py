"""A node's directory: where its files and sockets are, and the locks that guard it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from ...model.errors import InvalidConfigError, NodeUnavailableError
from .owner import Owner

DEFAULT = "tidelog-data"

_MAX_SOCKET_PATH = 103
_LOOKERS_PATIENCE_S = 30.0
_LOCK_PATIENCE_S = 0.3


class NodeDirectory:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        chosen = path or os.environ.get("TIDELOG_DIR") or DEFAULT
        self.path = Path(chosen).expanduser().absolute()
        self.config_file = self.path / "tidelog.toml"
        self.key_file = self.path / "node.key"
        self.audit_file = self.path / "audit.jsonl"
        self.log_file = self.path / "tidelog.log"
        self.backup_file = self.path / "backup.txt"
        """In a backup until its first start. It has the time at which the backup was made."""
        self.attempt_file = self.path / "join.attempt"
        self.run = self.path / "run"
        self.pid_file = self.run / "supervisor.pid"

    def as_owner(self) -> AbstractContextManager[None]:
        """Whatever writes here, or copies from here, does so inside this. It can be used again."""
        return Owner.of(self.path) or nullcontext()

    def create(self) -> None:
        with self.usable(), self.as_owner():
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            # A folder that holds other things is not ours to hide or to close off.
            if set(os.listdir(self.path)) <= {self.config_file.name}:
                self.path.chmod(0o700)
                self._sync_name()  # First, since the next line makes later calls skip it.
                (self.path / ".gitignore").write_text("*\n")
            self.run.mkdir(0o700, exist_ok=True)
            self.run.chmod(0o700)

    def _sync_name(self) -> None:
        """Any folder above it may be new too, as far up as its file system goes."""
        device = self.path.stat().st_dev
        for folder in self.path.resolve().parents:
            if folder.stat().st_dev == device:
                sync_folder(folder)

    def require(self) -> None:
        if not self.path.is_dir():
            raise NodeUnavailableError(
                f"there is no node directory at {self.path}. "
                "Create one with `tidelog start`, or name the right one with --dir."
            )

    @contextmanager
    def usable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = error.filename or self.path
            raise InvalidConfigError(f"dir: cannot use {where}: {error.strerror}.") from None

    def has_journal(self) -> bool:
        return (self.path / "journal").exists()

    def not_running(self) -> NodeUnavailableError:
        return NodeUnavailableError(
            f"no node is running in {self.path}. Start one with `tidelog start`."
        )

    def lock(self) -> int | None:
        """Takes the directory for this process, until the descriptor is closed. None if taken."""
        began_at = time.monotonic()
        with self.usable():
            while (fd := _try_lock(self.path, fcntl.LOCK_EX)) is None:
                # Clients that only look share the lock, which on a busy machine can take seconds.
                patience_s = _LOCK_PATIENCE_S if self.is_locked() else _LOOKERS_PATIENCE_S
                if time.monotonic() > began_at + patience_s:
                    return None
                time.sleep(0.01)
        return fd

    def is_locked(self) -> bool:
        with self.usable(), suppress(FileNotFoundError):
            fd = _try_lock(self.path, fcntl.LOCK_SH)
            if fd is None:
                return True
            os.close(fd)
        return False

    def succeed(self, role: str) -> int:
        """Waits until no earlier process holds `role`: a killed one can linger in the disk."""
        with self.as_owner():
            self.run.mkdir(0o700, exist_ok=True)
            fd = os.open(self.run / f"{role}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        return fd

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Keeps two commands from changing the key or the settings file at once."""
        with self.usable(), self.as_owner():
            fd = self.succeed("edit")
            try:
                yield
            finally:
                os.close(fd)

    def recorded_pid(self) -> int | None:
        try:
            return int(self.pid_file.read_bytes())
        except (OSError, ValueError):
            return None

    def socket_file(self, name: str) -> Path:
        return self.run / f"{name}.sock"

    @contextmanager
    def endpoint(self, name: str) -> Iterator[str]:
        """An ipc address for a socket of this node, good until the block ends."""
        path = self.socket_file(name)
        if len(os.fsencode(path)) <= _MAX_SOCKET_PATH and str(path).isprintable():
            yield f"ipc://{path}"
        elif os.path.isdir("/proc/self/fd"):
            fd = os.open(self.run, os.O_RDONLY)
            try:
                yield f"ipc:///proc/self/fd/{fd}/{path.name}"
            finally:
                os.close(fd)
        else:
            import tempfile

            with tempfile.TemporaryDirectory(dir="/tmp") as short:
                os.symlink(self.run, f"{short}/run")
                yield f"ipc://{short}/run/{path.name}"


def _try_lock(path: Path, mode: int) -> int | None:
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def replace_file(path: Path, data: bytes) -> None:
    """A crash leaves either the old file or the new one. Only its owner can read it."""
    staged = path.with_name(path.name + ".tmp")
    with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        _sync(file.fileno())
    staged.replace(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    with suppress(PermissionError):
        sync_path(path)


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        _sync(fd)
    finally:
        os.close(fd)


def _sync(fd: int) -> None:
    """As the journal's disk does, which this package may not import."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    else:
        os.fsync(fd)

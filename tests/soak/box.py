"""The machine whose power is cut: one node on one drive, of release 1 until it is upgraded."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from support import wait_for
from support.nodes import group_members
from support.releases import OURS
from tidelog.client import NodeUnavailableError, connect
from tidelog.journal.disk import LocalDisk
from tidelog.journal.files import list_all
from tidelog.tools.chaos.channels import RETENTION_AGE_S, set_policies
from tidelog.tools.chaos.member import PATIENCE_S
from tidelog.tools.chaos.rewrites import rewrites_under_way

_CLIENT_TIMEOUT_S = 1.0
"""About as long as a cut, so that some publishes are retried across it and some stay unknown."""
_SETTINGS = {
    "segment_size": "32KiB",
    "segment_age": "1s",  # A pack that lacks few events is thinned this often.
    "cache_size": "32KiB",
    "write_timeout": "60s",  # P3 lets a cut keep a write that has just been rejected as late.
}


class NotRecoveredError(Exception):
    pass


def _flags(fields):
    flags = {f"--{name.replace('_', '-')}": value for name, value in fields.items() if value}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


class Box:
    name = "box"

    def __init__(self, drive, log, release, syncs):
        self.drive, self.dir, self.release = drive, drive.path / self.name, release
        self.bus = connect(self.dir, _CLIENT_TIMEOUT_S)
        self.patient_bus = connect(self.dir, PATIENCE_S)
        self._log, self._process, self._last_old_segment = log, None, 0
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith("TIDELOG_")}
        if not syncs:
            self._environment["PYTHONPATH"] = str(Path(__file__).with_name("no_syncs"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._kill()
        self.bus.close()
        self.patient_bus.close()

    def upgrade(self):
        """While it is off. Retention comes only now, since release 1 can spare nothing from it."""
        self.release = OURS
        self._last_old_segment = max((name.last for name in self.files()), default=0)

        def set_channel(pattern, **fields):
            OURS.tidelog("channel", "set", pattern, *_flags(fields), "--dir", self.dir)

        set_policies(set_channel, self.name, has_peers=False)

    def switch_on(self):
        retention = {"retention_age": RETENTION_AGE_S if self.release == OURS else None}
        flags = _flags(_SETTINGS | retention | {"name": self.name, "dir": self.dir})
        with open(self._log, "ab") as log:
            self._process = subprocess.Popen(
                [self.release.bin / "tidelog", "run", *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                process_group=0,
            )

    def check_running(self):
        if os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            raise NotRecoveredError(f"it ended: {self._log.read_text().splitlines()[-1:]}")

    def wait_until_ready(self):
        def is_ready():
            self.check_running()
            with suppress(NodeUnavailableError):
                return all(it["state"] == "running" for it in self.bus.status()["actors"].values())

        try:
            wait_for(is_ready, PATIENCE_S)
        except AssertionError:
            raise NotRecoveredError(f"it was not ready after {PATIENCE_S:g} s") from None

    def freeze(self):
        os.killpg(self._process.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self._process.pid, signal.SIGCONT)

    def cut_power(self):
        """Returns what the node was doing."""
        self._kill()
        activities = self.activities()
        self.drive.cut()
        return activities

    def _kill(self):
        """The leader has not been waited for, so the group's number is still its own."""
        if process := self._process:
            os.killpg(process.pid, signal.SIGKILL)
            wait_for(lambda: not group_members(process.pid), PATIENCE_S)
            self._process = None
            process.wait()

    def files(self):
        return list_all(LocalDisk(self.dir))

    def old_segments(self):
        """How many of release 1's are not yet packed. The upgrade lasts until none is."""
        return sum(not it.is_pack and it.last <= self._last_old_segment for it in self.files())

    def activities(self):
        if self.release != OURS:
            return {"release 1"}
        rewrites = {str(rewrite) for rewrite in rewrites_under_way(LocalDisk(self.dir))}
        return rewrites | ({"upgrade"} if self.old_segments() else set())

    def verify(self):
        """What `tidelog verify` complains of, if anything."""
        command = [self.release.bin / "tidelog", "verify", "--dir", self.dir]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
        return (result.stdout + result.stderr).strip() if result.returncode else None

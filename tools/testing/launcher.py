"""Starts and kills nodes for a test process, through a fork server of its own."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...model.errors import NodeUnavailableError
from ...transport.directory.launch import Report
from .messages import Kill, Start, decode_reports, encode


class Launcher:
    def __init__(self) -> None:
        self._server: subprocess.Popen[bytes] | None = None

    def start(self, settings_by_dir: Mapping[Path, dict[str, Any]]) -> list[str | None]:
        """Starts them side by side, or none of them. Returns the address that each listens on."""
        reports = self._ask(Start({str(dir): own for dir, own in settings_by_dir.items()}))
        for report in reports:
            if report.failure:
                self.kill(settings_by_dir)
                raise report.failure.error()
        return [report.address for report in reports]

    def kill(self, dirs: Iterable[Path]) -> None:
        """Returns when their processes are gone. One that is not running is passed over."""
        if self._server:
            self._ask(Kill(list(map(str, dirs))))

    def close(self) -> None:
        """Ends the server and all its nodes. The next start brings a new one."""
        server, self._server = self._server, None
        if server:
            server.terminate()
            with suppress(BrokenPipeError), server:
                pass

    def _ask(self, request: Start | Kill) -> list[Report]:
        server = self._server = self._server or _start_server()
        assert server.stdin and server.stdout
        try:
            with suppress(BrokenPipeError):
                server.stdin.write(encode(request))
                server.stdin.flush()
            if not (line := server.stdout.readline()):
                raise NodeUnavailableError(
                    "the process that starts nodes for tests has ended, and they with it. "
                    "If it was not killed, its standard error says why."
                )
        except BaseException:  # After a test's timeout, say, the next would get this one's reply.
            self.close()
            raise
        return decode_reports(line)


def _start_server() -> "subprocess.Popen[bytes]":
    """The settings of a developer's own node, such as its port, are not for those of tests."""
    environment = {name: own for name, own in os.environ.items() if not name.startswith("TIDELOG_")}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__.rpartition(".")[0], str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        process_group=0,  # Ctrl-C is for pytest, whose teardown may still need the nodes.
    )

"""The fork server: the parent of every node of one test process.

Invariant: no node outlives it, and it ends when the test process does, however that ends. It
signals a node only while it has not collected that node's supervisor, so the id is still that
node's. If it is killed itself, each supervisor notices within a second, and stops.
"""

import os
import select
import signal
import sys
from contextlib import suppress

import msgspec

from ...model.errors import NodeUnavailableError
from ...transport.directory.launch import Report
from ...transport.directory.orphans import adopt_orphans
from ...transport.messages.client import Failure
from .forking import fork_node, preload
from .messages import Kill, Start, decode_request, encode

_REQUESTS, _REPLIES = 0, 1
_LOOK_S = 0.1


class _ForkServer:
    def __init__(self, parent_pid: int) -> None:
        self._parent_pid = parent_pid
        self._supervisors: dict[str, int] = {}
        self._is_stopping = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_stopping", True))

    def serve(self) -> None:
        try:
            while line := self._read_line(_REQUESTS):
                request, reports = decode_request(line), []
                if isinstance(request, Start):
                    reports = self._start(request)
                else:
                    self._kill(request)
                with suppress(BrokenPipeError), open(_REPLIES, "wb", closefd=False) as replies:
                    replies.write(encode(reports))
        finally:
            self._kill(Kill(list(self._supervisors)))

    def _start(self, request: Start) -> list[Report]:
        pipes = {}
        for dir, settings in request.settings_by_dir.items():
            self._supervisors[dir], pipes[dir] = fork_node(dir, settings)
        return [self._report(dir, pipe) for dir, pipe in pipes.items()]

    def _report(self, dir: str, pipe: int) -> Report:
        line = self._read_line(pipe)
        os.close(pipe)
        if line:
            return msgspec.json.decode(line, type=Report)
        cause = f"the node ended while starting. `tidelog run --dir {dir}` will show why."
        return Report(failure=Failure.of(NodeUnavailableError(cause)))

    def _kill(self, request: Kill) -> None:
        groups = [self._supervisors.pop(dir) for dir in request.dirs if dir in self._supervisors]
        for group in groups:
            with suppress(ProcessLookupError, PermissionError):  # macOS, if all have ended.
                os.killpg(group, signal.SIGKILL)
        for group in groups:
            with suppress(ChildProcessError):
                while True:
                    os.waitpid(-group, 0)

    def _read_line(self, pipe: int) -> bytes:
        """Empty at the pipe's end, or once the test process has gone or sent SIGTERM.

        A process that a test has forked can keep the requests' pipe open after that.
        """
        line = b""
        while not line.endswith(b"\n"):
            if self._is_stopping or os.getppid() != self._parent_pid:
                return b""
            if select.select([pipe], [], [], _LOOK_S)[0]:
                if not (more := os.read(pipe, 1 << 16)):
                    return b""
                line += more
        return line


if __name__ == "__main__":
    adopt_orphans()
    preload()
    _ForkServer(int(sys.argv[1])).serve()

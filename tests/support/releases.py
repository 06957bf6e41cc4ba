"""An installed tidelog, ours or another: its command, its Python API and its nodes.

A test that takes a `Release` reads the same for any of them.
"""

import inspect
import json
import os
import subprocess
import textwrap
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path

from support import TIDELOG, forks, tidelog
from tidelog.client import start_node

_CALL = """
import json, sys
from tidelog.client import *
{source}
result = {name}(*json.load(sys.stdin))
if {is_async}:
    import asyncio
    result = asyncio.run(result)
print(json.dumps(result))
"""

_HOST = """
import json, sys
from tidelog.client import start_node
dir, settings = json.loads(input())
with start_node(dir, **settings) as node:
    print(json.dumps([node.pid, node.key, node.address]), flush=True)
    for method, arguments, options in map(json.loads, sys.stdin):
        print(json.dumps(getattr(node, method)(*arguments, **options)), flush=True)
"""


@dataclass(frozen=True)
class Release:
    bin: Path

    def tidelog(self, *arguments, **options):
        """Runs this release's command, and checks its exit status."""
        return tidelog(*arguments, program=str(self.bin / "tidelog"), **options)

    def python(self, code):
        # Without -P, a folder in the working directory could stand in for the package.
        return [self.bin / "python", "-P", "-c", code]

    def call(self, function, *arguments):
        """Runs `function`, which may be `async`, as a program that uses this release.

        Only its source goes there. It sees what `tidelog.client` exports, and imports the rest
        itself. Arguments and the result cross as JSON, and paths arrive as text.
        """
        code = _CALL.format(
            source=textwrap.dedent(inspect.getsource(function)),
            name=function.__name__,
            is_async=inspect.iscoroutinefunction(function),
        )
        given = json.dumps(arguments, default=os.fspath)
        return json.loads(subprocess.check_output(self.python(code), input=given, text=True))

    def start_node(self, dir, **settings):
        if self != OURS:
            return HostedNode(self, dir, settings)
        return (forks.start_node if forks.can_fork() else start_node)(dir, **settings)

    def environment(self):
        """For a script that finds `tidelog` on its path."""
        return os.environ | {"PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}"}


OURS = Release(Path(TIDELOG).parent)


class HostedNode:
    """What another release's `start_node` returns, kept in a process that ends with this one."""

    def __init__(self, release, dir, settings):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._host = subprocess.Popen(release.python(_HOST), text=True, **pipes)
        self.pid, self.key, self.address = self._ask(dir, settings)

    def _ask(self, *question):
        print(json.dumps(question, default=os.fspath), file=self._host.stdin, flush=True)
        answer = self._host.stdout.readline()
        assert answer, "the other release failed: see the captured standard error"
        return json.loads(answer)

    def _call(self, method, /, *arguments, **options):
        return self._ask(method, arguments, options)

    add_peer = partialmethod(_call, "add_peer")
    remove_peer = partialmethod(_call, "remove_peer")
    add_client = partialmethod(_call, "add_client")
    remove_client = partialmethod(_call, "remove_client")

    def stop(self):
        if self._host.returncode is None:
            self._host.communicate()

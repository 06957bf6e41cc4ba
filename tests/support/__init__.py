"""What the tests share."""

import json
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from random import Random

from support import forks

ROOT = Path(__file__).parents[2]
TIDELOG = str(Path(sys.executable).with_name("tidelog"))


def wait_for(condition, timeout=20.0):
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.02)
    return value


@contextmanager
def reserved_port():
    """A port on loopback that a server can listen on, and that no one else gets while it is down.

    Linux lets a listener share the port with a socket that is only bound, and gives it to no one
    who asks for any port.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def tidelog(*arguments, status=0, program=TIDELOG, **options):
    """Runs the command, and checks its exit status."""
    options.setdefault("text", not isinstance(options.get("input"), bytes))
    command = [program, *map(str, arguments)]
    if program == TIDELOG and options.keys() <= {"text", "input", "cwd"} and forks.can_fork():
        result = forks.run(command, timeout=100, **options)
    else:
        result = subprocess.run(command, capture_output=True, timeout=100, **options)
    assert result.returncode == status, result.stderr
    return result


def noise(size, seed=0):
    """Bytes that do not compress, so that they take their size on a link."""
    return Random(seed).randbytes(size)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def blocks(page, language):
    """The code in a Markdown file."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def only_error(result):
    """The one line that a failed command printed."""
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line.removeprefix("error: ")

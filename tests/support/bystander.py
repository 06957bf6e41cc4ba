"""A client that publishes steadily in a process of its own, whatever else a test does to a node."""

import json
import select
import subprocess
import sys
import time
from contextlib import contextmanager

from tidelog.client import TidelogError, connect

GRACE_S = 0.3


@contextmanager
def unharmed(node, write_timeout_s=2.0):
    """Checks that all its publishes succeed within P2's bound, that no actor dies, and that the
    node then starts again with them all."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", __file__, node.dir], **pipes) as bystander:
        assert bystander.stdout.readline()
        try:
            yield
        finally:
            report = bystander.communicate()[0]
    count, errors, longest_s = json.loads(report)
    print(f"the longest of {count} publishes took {longest_s:.3f} s")
    assert errors == [] and longest_s < write_timeout_s + GRACE_S
    assert not any(actor["restarts"] for actor in node.bus.status()["actors"].values())
    assert node.restart().data("bystander") == list(range(count))


def main():
    bus, count, errors, longest_s = connect(sys.argv[1]), 0, [], 0.0
    while not (count and select.select([sys.stdin], [], [], 0.005)[0]):
        began = time.monotonic()
        try:
            bus.publish("bystander", count)
        except TidelogError as error:
            errors.append(str(error))
        longest_s, count = max(longest_s, time.monotonic() - began), count + 1
        if count == 1:
            print("publishing", flush=True)
    print(json.dumps([count, errors, longest_s]))


if __name__ == "__main__":
    main()

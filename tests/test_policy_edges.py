"""Policies beside other traffic, after changes of mind, and at the end of the disk."""

import time

from support import wait_for
from support.nodes import steady_load, wait_for_progress


def test_steady_drops_on_one_channel_put_off_no_other(start):
    """It only reads, since `channel list` would have the policies applied."""
    node = start()
    node.set_channel("load", age="100ms")
    node.set_channel("commands", age="200ms")
    node.set_channel("config", latest=True)
    with steady_load(node, publishers=1) as (ledger,):
        wait_for_progress(ledger)
        wait_for(lambda: node.count("load") < len(ledger) / 10)
        for rate in range(3):
            node.bus.publish("config", rate, subject="pump")
        node.bus.publish("commands", "open")
        published_at = time.monotonic()
        wait_for(lambda: not node.count("commands"))
        assert time.monotonic() - published_at < 5
        wait_for(lambda: node.data("config") == [2])

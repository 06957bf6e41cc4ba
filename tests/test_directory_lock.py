"""Only a node, or a command that changes the journal, keeps a node from its directory."""

import fcntl
import os

from tidelog.transport.directory import layout


def test_client_that_is_slow_to_look_whether_a_node_runs_is_waited_for(tmp_path, monkeypatch):
    directory, now, looker = layout.NodeDirectory(tmp_path), [0], os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(looker, fcntl.LOCK_SH)

    class Time:
        def monotonic():
            return now[0]

        def sleep(_):
            now[0] += 1
            if now[0] == 10:
                os.close(looker)

    monkeypatch.setattr(layout, "time", Time)
    held = directory.lock()
    assert held is not None and now == [10]
    assert directory.lock() is None and now[0] < 15
    os.close(held)

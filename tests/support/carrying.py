"""Folders that stand in for sticks, and the nodes that they visit."""

import io
import shutil
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

from tidelog.tools.carry import sync_via
from tidelog.tools.common.access import ask
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.messages.client import Channels, PageChannels


def introduce(site, hub, **grants):
    """Neither gets an address. `grants` are the hub's."""
    hub.process.add_peer(site.name, site.key, **grants)
    site.process.add_peer(hub.name, hub.key)


def carry(node, stick, peer=None):
    """Returns what the command said. It runs in this process, which is several times quicker."""
    with redirect_stderr(io.StringIO()) as said:
        sync_via(NodeDirectory(node.dir), str(stick), peer)
    return said.getvalue()


def files(stick):
    return sorted(stick.glob("*.tidelog"))


def copy_of(stick):
    return Path(shutil.copytree(stick, tempfile.mkdtemp(dir=stick.parent), dirs_exist_ok=True))


def waiting(node, channel="alarms"):
    rows = ask(NodeDirectory(node.dir), PageChannels(""), Channels).channels
    return next(row.waiting for row in rows if row.name == channel)


def restore(node, backup):
    shutil.copytree(backup, node.wipe().dir, dirs_exist_ok=True)
    return node.start()

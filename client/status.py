"""Gathers a node's status. Each part is asked by itself, so one that is down is named."""

import os
import shutil
from contextlib import suppress

from ..model.errors import InvalidConfigError, TidelogError
from ..model.status import NodeStatus, PeerStatus
from ..transport.directory.layout import NodeDirectory
from ..transport.messages.client import GetPeers, GetStatus, Status
from ..transport.sockets.targets import ConnectionLostError, Remote, Target
from .protocol import Call, Conversation, Flow, expect

_PATIENCE_S = 2.0


def gather_status(conversation: Conversation, target: Target, channels: bool) -> Flow[NodeStatus]:
    if isinstance(target, Remote):
        page = yield from conversation.request(GetStatus("", channels), Status)
        return (yield from _with_channels(conversation, page, channels))
    whole = NodeStatus()
    whole.merge((yield from conversation.request(GetStatus(), Status, to="supervisor")).part)
    for role, request in (("broker", GetStatus("", channels)), ("peer-link", GetPeers())):
        if whole.actors[role].state != "running":
            break
        try:
            page = expect(Status, (yield Call(request, conversation.clock() + _PATIENCE_S)))
            whole.merge((yield from _with_channels(conversation, page, channels)))
        except (TidelogError, ConnectionLostError):
            whole.merge(NodeStatus(problems=[f"the {role} does not answer"]))
            break
    _add_local_facts(whole, target.directory)
    return whole


def _with_channels(conversation: Conversation, page: Status, wanted: bool) -> Flow[NodeStatus]:
    status = page.part
    while page.more:
        page = yield from conversation.request(GetStatus(status.channels[-1].name), Status)
        status.channels += page.part.channels
    if not wanted:
        status.channels = []  # Release 1 lists them all the same.
    return status


def _add_local_facts(status: NodeStatus, directory: NodeDirectory) -> None:
    import psutil

    from ..transport.directory.bridges import running_bridges
    from ..transport.directory.config import load_roster

    status.bridges = running_bridges(directory)
    for actor in status.actors.values():
        with suppress(psutil.Error):
            actor.rss_bytes = psutil.Process(actor.pid).memory_info().rss if actor.pid else 0
    with suppress(OSError):
        status.disk_free_bytes = shutil.disk_usage(directory.path).free
        status.journal_bytes = 0
        for file in os.scandir(directory.path / "journal"):
            with suppress(FileNotFoundError):  # It has just been packed.
                status.journal_bytes += file.stat().st_size
    if not status.peers:
        with suppress(InvalidConfigError):
            status.peers = [PeerStatus(peer.name) for peer in load_roster(directory).peers]

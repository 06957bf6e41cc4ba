"""What a client can do, as flows that the blocking client and the asyncio client share."""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from ..model.errors import (
    InvalidConfigError,
    InvalidEventError,
    NodeUnavailableError,
    TidelogError,
)
from ..model.event import Event, Receipt
from ..model.payload import Payload
from ..model.status import NodeStatus, PeerStatus
from ..model.units import format_time, parse_duration
from ..transport.connection import URL_SCHEME, ConnectionLostError, Local, Remote, Target
from ..transport.directory import NodeDirectory
from ..transport.keys import load_keys
from ..transport.messages import GetPeers, GetStatus, Status, Sync, Synced
from .protocol import Call, Conversation, Flow, expect, receipts

Duration = float | str
PathLike = str | os.PathLike[str]

_STATUS_PATIENCE_S = 2.0


def seconds(name: str, value: Duration) -> float:
    try:
        return min(parse_duration(value), 1e9)
    except ValueError as error:
        raise InvalidConfigError(f"{name}: {error}.") from None


def find_target(dir_or_url: PathLike | None, dir: PathLike | None) -> Target:
    if isinstance(dir_or_url, str) and "://" in dir_or_url:
        if not dir_or_url.startswith(URL_SCHEME):
            raise InvalidConfigError(f"url: a node's URL is {URL_SCHEME}HOST:PORT/NODEKEY.")
        return Remote.parse(dir_or_url, load_keys(NodeDirectory(dir)))
    return Local(NodeDirectory(dir_or_url or dir))


def unwrap(event: Event) -> Event:
    """`publish` takes either data and attributes, or a whole `Event` in place of the data."""
    if not isinstance(event.data, Event):
        return event
    if event != Event(event.data):
        raise InvalidEventError("an Event has its own attributes. Set them there.")
    return event.data


def publish(
    conversation: Conversation, channel: str, events: Iterable[Event], expected: str | None
) -> Flow[list[Receipt]]:
    events = events if isinstance(events, list) else list(events)
    if not events:
        return []
    try:
        payload = Payload.of(events, conversation.token(), format_time(time.time()))
    except AttributeError:
        raise InvalidEventError("publish_many takes Event objects, as in Event(data).") from None
    stored = yield from conversation.publish(channel, payload, len(events), expected)
    return receipts(payload.ids(len(events)), stored)


def sync(conversation: Conversation, peer: str | None, timeout: Duration) -> Flow[dict[str, Any]]:
    timeout_s = seconds("timeout", timeout)
    outcome = yield from conversation.request(Sync(peer, timeout_s), Synced, timeout_s)
    if outcome.unreached:
        reasons = "; ".join(f"{name} ({why})" for name, why in outcome.unreached.items())
        raise NodeUnavailableError(f"after {timeout_s:g}s, still not level with {reasons}.")
    return {"level": outcome.level, "unshared": outcome.unshared}


def status(conversation: Conversation, target: Target) -> Flow[dict[str, Any]]:
    """Asks each part of the node by itself, so one that is down is named, and not waited for."""
    if isinstance(target, Remote):
        whole = (yield from conversation.request(GetStatus(), Status)).part
        return dict(msgspec.to_builtins(whole))
    whole = NodeStatus()
    whole.merge((yield from conversation.request(GetStatus(), Status, to="supervisor")).part)
    for role, request in (("broker", GetStatus()), ("peer-link", GetPeers())):
        try:
            if whole.actors[role].state != "running":
                break
            reply = yield Call(request, conversation.clock() + _STATUS_PATIENCE_S)
            whole.merge(expect(Status, reply).part)
        except (TidelogError, ConnectionLostError):
            whole.merge(NodeStatus(problems=[f"the {role} does not answer"]))
            break
    _add_local_facts(whole, target.directory)
    return dict(msgspec.to_builtins(whole))


def _add_local_facts(status: NodeStatus, directory: NodeDirectory) -> None:
    import psutil

    from ..transport.config import load_roster

    for actor in status.actors.values():
        with suppress(psutil.Error):
            actor.rss_bytes = psutil.Process(actor.pid).memory_info().rss if actor.pid else 0
    with suppress(OSError):
        status.disk_free_bytes = shutil.disk_usage(directory.path).free
        segments = (directory.path / "journal").glob("*.seg")
        status.journal_bytes = sum(segment.stat().st_size for segment in segments)
    if not status.peers:
        with suppress(InvalidConfigError):
            status.peers = [PeerStatus(peer.name) for peer in load_roster(directory).peers]

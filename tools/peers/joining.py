"""`tidelog join`."""

import itertools
import os
import random
import re
import sys
import time
from contextlib import closing, suppress

from msgspec.structs import replace

from ...client.protocol import Conversation, Flow, expect
from ...model.admission import check_name, name_from
from ...model.errors import ForbiddenError, InvalidConfigError, NodeUnavailableError, TidelogError
from ...model.grants import Peer, Roster
from ...transport.directory import in_force
from ...transport.directory.config import load_roster, load_settings
from ...transport.directory.edits import editing, remember_name
from ...transport.directory.keys import ensure_keys, format_key
from ...transport.directory.layout import NodeDirectory, replace_file
from ...transport.directory.tokens import MAX_TOKEN_BYTES, Token
from ...transport.messages.client import Done, GetStatus, Status
from ...transport.messages.envelope import encode
from ...transport.messages.internal.supervisor import Rename
from ...transport.messages.joining import Joined, Redeem
from ...transport.sockets.connection import Connection
from ...transport.sockets.targets import ConnectionLostError, Remote
from ..common.access import converse
from ..common.terminal import say

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 60.0
_LEAST_DIAL_S, _ANSWER_S = 2.0, 30.0
_ATTEMPT_BYTES = 8


def join(directory: NodeDirectory, text: str, name: str | None, timeout_s: float) -> None:
    if text == "-":
        text = sys.stdin.buffer.read(MAX_TOKEN_BYTES).decode("utf-8-sig", "replace")
    token = Token.parse(text)
    if name is not None:
        check_name(name)
    directory.create()
    load_settings(directory, {})  # A file that cannot be edited must not spend a use.
    if (key := ensure_keys(directory).public) == token.inviter_key:
        raise InvalidConfigError("token: this node made it. Run `tidelog join` on the other one.")
    joined = _redeem_patiently(directory, token, format_key(key), name, timeout_s)
    check_name(name := joined.listed.name)
    with editing(directory) as edit:
        roster = load_roster(directory)
        edit.document["name"] = name
        if (inviter := _mirror(roster, token, joined)) not in roster.peers:
            edit.add_party(inviter)
    directory.attempt_file.unlink(missing_ok=True)
    if directory.is_locked():
        _rename_running(directory, name)
    sent, received = (" ".join(own) or "nothing" for own in (inviter.send, inviter.receive))
    say(f"joined {inviter.name} as {name}: it sends {sent}, and receives {received}")
    if inviter in roster.peers:
        say(
            "it had joined before, which is fine. But if this directory is a copy of another "
            "device's, run `tidelog key --new`, and join again."
        )


def _redeem_patiently(
    directory: NodeDirectory, token: Token, key: str, name: str | None, timeout_s: float
) -> Joined:
    deadline, pause_s = time.monotonic() + timeout_s, _FIRST_PAUSE_S
    while True:
        try:
            return _redeem(directory, token, key, name, deadline)
        except NodeUnavailableError as error:
            reason = str(error).removesuffix(".")
        except TidelogError:
            remember_name(directory, name_from(key))  # Not `name`, which may be another's.
            raise
        if pause_s == _FIRST_PAUSE_S:
            # A node that starts meanwhile must not publish under its image's host name.
            remember_name(directory, name or name_from(key))
        if (left_s := deadline - time.monotonic()) <= 0:
            raise NodeUnavailableError(f"{reason}. Joining again is safe, and --timeout waits.")
        if pause_s == _FIRST_PAUSE_S and left_s > _LONGEST_PAUSE_S:
            say(f"{reason}. Still trying.")
        time.sleep(min(left_s, pause_s * random.uniform(0.5, 1)))
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _redeem(
    directory: NodeDirectory, token: Token, key: str, name: str | None, deadline: float
) -> Joined:
    connection = Connection(Remote(token.address, token.inviter_key, token.keys))
    try:
        connection.dial(max(deadline, time.monotonic() + _LEAST_DIAL_S))
    except ForbiddenError:
        raise ForbiddenError(
            f"{token.address} has removed this invitation, or never had it. Ask for a new one."
        ) from None
    with closing(connection), suppress(ConnectionLostError):
        answer_by = time.monotonic() + _ANSWER_S
        is_sent = connection.send(encode(1, Redeem(key, name, _attempt(directory, token))))
        while is_sent and time.monotonic() < answer_by:
            if (reply := connection.reply_to(1)) is not None:
                return expect(Joined, reply)
    raise NodeUnavailableError(f"{token.address} did not answer")


def _attempt(directory: NodeDirectory, token: Token) -> str | None:
    """Made only once the inviter is reached, so that copies of an image do not share it."""
    with directory.editing():
        if load_roster(directory).peer(format_key(token.inviter_key)):
            return None
        if not directory.attempt_file.exists():
            replace_file(directory.attempt_file, os.urandom(_ATTEMPT_BYTES))
        return directory.attempt_file.read_bytes().ljust(_ATTEMPT_BYTES)[:_ATTEMPT_BYTES].hex()


def _mirror(roster: Roster, token: Token, joined: Joined) -> Peer:
    """Link flags stay with the inviter, where they bind both sides and can be changed."""
    key = format_key(token.inviter_key)
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", joined.inviter)[:64].strip("-_") or "hub"
    if any(peer.name == name for peer in roster.peers):
        name = f"{name}-{key[:10]}"
    grants = {"send": joined.listed.receive, "receive": joined.listed.send}
    return replace(roster.peer(key) or Peer(name, key), address=token.address, **grants)


def _rename_running(directory: NodeDirectory, name: str) -> None:
    converse(directory, lambda conversation: _renaming(conversation, name))
    if settings := in_force.recorded(directory):
        if settings["name"].is_passing and settings["name"].value != name:
            say(f"warning: its old name came from a {settings['name'].source}. Take that away.")
        with directory.as_owner():
            in_force.record(directory, settings | {"name": in_force.Setting(name, "file", name)})


def _renaming(conversation: Conversation, name: str) -> Flow[None]:
    """Ends when the old broker is gone, so that the next publish has the new name."""
    before = (yield from conversation.request(GetStatus(), Status, to="supervisor")).part
    if before.name == name:
        return
    yield from conversation.request(Rename(name), Done, to="supervisor")
    deadline = conversation.clock() + conversation.timeout_s
    for attempt in itertools.count(1):
        now = (yield from conversation.request(GetStatus(), Status, to="supervisor")).part
        is_renamed = all(
            now.actors[role].state == "running" and now.actors[role].pid != before.actors[role].pid
            for role in ("broker", "peer-link")
        )
        if is_renamed or not (yield from conversation.pause(attempt, deadline)):
            return

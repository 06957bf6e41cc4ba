"""`tidelog invite add` and `invite list`."""

import os
import time
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from ...model.errors import InvalidConfigError
from ...model.grants import NAME, Invitation
from ...model.settings import split_address
from ...model.units import counted, format_duration
from ...transport.directory import in_force
from ...transport.directory.config import load_roster
from ...transport.directory.edits import make_peer
from ...transport.directory.invitations import add_invitation
from ...transport.directory.keys import KeyPair, ensure_keys, format_key
from ...transport.directory.layout import NodeDirectory
from ...transport.directory.tokens import Token
from ..common.terminal import say
from .roster import warn_of_pings

_LONGEST_S = 100 * 365 * 86400


def invite(
    directory: NodeDirectory, address: str, uses: int, expires: float, name: str | None, **link: Any
) -> str:
    """Returns the token, which is kept nowhere."""
    if not 0 < expires <= _LONGEST_S:
        raise InvalidConfigError("expires: it must be longer than zero, and at most 100 years.")
    if name is not None and uses > 1:
        raise InvalidConfigError("uses: an invitation with --name is for one device.")
    keys = KeyPair.generate()
    peer = make_peer(NAME, format_key(keys.public), None, **link)
    until = datetime.fromtimestamp(int(time.time() + expires) + 1, UTC)
    terms = peer.send, peer.receive, peer.ping, peer.linger, peer.budget
    invitation = Invitation(os.urandom(4).hex(), peer.key, address, until, uses, name, *terms)
    add_invitation(directory, invitation)
    say(
        f"added invitation {invitation.id}, for {counted(uses, 'use')} within "
        f"{format_duration(expires)}. Keep the token secret, and give it to `tidelog join`"
    )
    warn_of_pings(peer)
    if split_address(address)[0] in ("0.0.0.0", "::"):
        say(f"warning: other machines cannot dial {address}. Give this one's name or address.")
    if not in_force.current(directory)["listen"].value:
        say("warning: nobody can join until this node listens. See `tidelog config set listen`.")
    return Token(address, ensure_keys(directory).public, keys).format()


class InvitationRow(Struct):
    id: str
    state: str
    """`open`, `spent` or `expired`."""
    used: int
    uses: int
    expires: datetime
    name: str | None
    address: str
    send: tuple[str, ...]
    receive: tuple[str, ...]


def list_invitations(directory: NodeDirectory) -> list[InvitationRow]:
    directory.require()
    return [
        InvitationRow(
            own.id,
            own.state(time.time()),
            len(own.joined),
            own.uses,
            own.expires,
            own.name,
            own.address,
            own.send,
            own.receive,
        )
        for own in load_roster(directory).invitations
        if not own.removed
    ]

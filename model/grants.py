"""Who may connect to a node, and what each of them may do."""

from datetime import datetime
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from .errors import ForbiddenError
from .filter import Filter, matches_any, may_overlap
from .payload import Payload
from .policies import Policy

NAME = "{name}"
"""In an invitation's grants, this stands for the name of whoever joins."""


class Peer(Struct, frozen=True):
    name: str
    key: str
    address: str | None = None
    send: tuple[str, ...] = ()
    receive: tuple[str, ...] = ()
    ping: str | float | None = None
    linger: str | float | None = None
    budget: tuple[str, ...] = ()
    """These three are as they were typed. `Terms` has what they mean."""


class RemoteClient(Struct, frozen=True):
    name: str
    key: str
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    subject: str | None = None

    def narrow(self, filter: Filter) -> Filter:
        """`filter`, cut down to what this client may read."""
        for pattern in filter.patterns:
            if not any(may_overlap(pattern, granted) for granted in self.read):
                raise self._forbidden(f"read {pattern}", "--read")
        if self.subject is not None and filter.subject not in (None, self.subject):
            raise self._forbidden(f"read subject {filter.subject!r}", "--subject")
        return structs.replace(filter, subject=self.subject or filter.subject, within=self.read)

    def check_write(self, channel: str) -> None:
        if not matches_any(self.write, channel):
            raise self._forbidden(f"write to {channel}", "--write")

    def check_subjects(self, payload: Payload) -> None:
        if self.subject is not None and set(payload.subject) != {self.subject}:
            raise self._forbidden(f"write with any subject but {self.subject!r}", "--subject")

    def _forbidden(self, action: str, flag: str) -> ForbiddenError:
        return ForbiddenError(
            f"client {self.name} may not {action}. "
            f"The node's owner can change that with `tidelog client add {flag}`."
        )


class Invitation(Struct, frozen=True):
    id: str
    key: str
    """The public half of the one in its token."""
    address: str
    expires: Annotated[datetime, Meta(tz=True)]
    uses: Annotated[int, Meta(ge=1)] = 1
    name: str | None = None
    send: tuple[str, ...] = ()
    receive: tuple[str, ...] = ()
    ping: str | float | None = None
    linger: str | float | None = None
    budget: tuple[str, ...] = ()
    removed: bool = False
    """It stays listed, so that its key is known, and the channels of those who joined."""
    joined: dict[str, tuple[str, str]] = {}
    """For each key that used it, the name and the attempt."""

    def state(self, now: float) -> Literal["open", "spent", "expired"]:
        if len(self.joined) >= self.uses:
            return "spent"
        return "open" if now < self.expires.timestamp() else "expired"

    def peer(self, name: str, key: str) -> Peer:
        send, receive = (
            tuple(pattern.replace(NAME, name) for pattern in patterns)
            for patterns in (self.send, self.receive)
        )
        return Peer(name, key, None, send, receive, self.ping, self.linger, self.budget)


class Removed(Struct, frozen=True):
    """A key that was taken off the list."""

    key: str
    name: str
    channels: tuple[str, ...] = ()
    client: bool = False


class Roster(Struct, frozen=True, dict=True):
    """What the settings file lists: every key, and the policies of channels."""

    peers: tuple[Peer, ...] = ()
    clients: tuple[RemoteClient, ...] = ()
    policies: tuple[Policy, ...] = ()
    invitations: tuple[Invitation, ...] = ()
    removed: tuple[Removed, ...] = ()

    def peer(self, key: str) -> Peer | None:
        return self._peers_by_key.get(key)

    def client(self, key: str) -> RemoteClient | None:
        return self._clients_by_key.get(key)

    def invitation(self, key: str) -> Invitation | None:
        return self._invitations_by_key.get(key)

    def former_holder(self, key: str) -> str | None:
        """For a key that is not listed. One that joined is known even if its table was deleted."""
        return self._former_holders.get(key)

    @cached_property
    def _former_holders(self) -> dict[str, str]:
        holders = {own.key: f"invitation {own.id}" for own in self.invitations}
        for invitation in self.invitations:
            holders |= {key: f"peer {name}" for key, (name, _) in invitation.joined.items()}
        return holders | {
            own.key: f"{'client' if own.client else 'peer'} {own.name}" for own in self.removed
        }

    @cached_property
    def _invitations_by_key(self) -> dict[str, Invitation]:
        return {own.key: own for own in self.invitations if not own.removed}

    @cached_property
    def _peers_by_key(self) -> dict[str, Peer]:
        return {peer.key: peer for peer in self.peers}

    @cached_property
    def _clients_by_key(self) -> dict[str, RemoteClient]:
        return {client.key: client for client in self.clients}

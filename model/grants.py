"""Who may connect to a node, and what each of them may do."""

from functools import cached_property

from msgspec import Struct, structs

from .errors import ForbiddenError
from .filter import Filter, matches_any, may_overlap
from .payload import Payload
from .policies import Policy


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
        if not any(may_overlap(filter.channel, granted) for granted in self.read):
            raise self._forbidden(f"read {filter.channel}", "--read")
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


class Roster(Struct, frozen=True, dict=True):
    """What the settings file lists: every key, and the policies of channels."""

    peers: tuple[Peer, ...] = ()
    clients: tuple[RemoteClient, ...] = ()
    policies: tuple[Policy, ...] = ()

    def peer(self, key: str) -> Peer | None:
        return self._peers_by_key.get(key)

    def client(self, key: str) -> RemoteClient | None:
        return self._clients_by_key.get(key)

    @cached_property
    def _peers_by_key(self) -> dict[str, Peer]:
        return {peer.key: peer for peer in self.peers}

    @cached_property
    def _clients_by_key(self) -> dict[str, RemoteClient]:
        return {client.key: client for client in self.clients}

"""One visit of a folder to a node: whom it serves, what comes in, and what is left there."""

from collections.abc import Iterable

from ...model.errors import InvalidConfigError
from ...model.grants import Peer, Roster
from ...model.units import counted, format_size
from ...transport.directory.config import load_roster
from ...transport.directory.keys import format_key, load_keys, parse_key
from ...transport.directory.layout import NodeDirectory
from ..common.connecting import await_node
from ..common.terminal import say
from .folder import Folder
from .intake import Intake
from .outgoing import Consignment, Outgoing

_NAMED = 10


def sync_via(directory: NodeDirectory, via: str, name: str | None) -> None:
    await_node(directory)
    folder, keys, roster = Folder(via), load_keys(directory), load_roster(directory)
    incoming, earlier = folder.correspondence(keys.public)
    _warn_of_strays(folder, incoming, roster)
    peers = _served(roster, name, {*incoming, *earlier}, via)

    intakes = {parse_key(peer.key): Intake(directory, keys, peer) for peer in peers}
    for key, intake in intakes.items():
        intake.take(incoming.get(key, []))

    outgoing = Outgoing(directory, keys, folder)
    try:
        for key, intake in intakes.items():
            outgoing.plan(intake.peer, intake.shown, earlier.get(key, []))
        outgoing.write()
    except OSError as error:
        raise InvalidConfigError(
            f"via: cannot write to {via}: {error.strerror}. This node still has what it was "
            "sending. Run the command again, with this stick or another."
        ) from None
    _report(outgoing.consignments, via)
    say("all is written, and the stick may be pulled")
    for intake in intakes.values():
        if intake.failure:
            raise intake.failure


def _served(roster: Roster, name: str | None, found: set[bytes], via: str) -> list[Peer]:
    """`found` has the keys with a file in the folder, from us or to us."""
    listed = [peer for peer in roster.peers if name in (None, peer.name)]
    if not listed:
        which = f"no peer is named {name}" if name else "no peer is listed"
        raise InvalidConfigError(f"{which}. Add one with `tidelog peer add NAME --key KEY`.")
    if len(listed) == 1:
        return listed
    if peers := [peer for peer in listed if parse_key(peer.key) in found]:
        return peers
    raise InvalidConfigError(
        f"via: {via} has no file from any of this node's {len(listed):,} peers. "
        "Say whom it goes to with --peer NAME."
    )


def _warn_of_strays(folder: Folder, senders: Iterable[bytes], roster: Roster) -> None:
    warnings = [f"{path.name} {problem}." for path, problem in folder.junk.items()]
    for key in map(format_key, senders):
        if roster.peer(key):
            continue
        if whose := roster.former_holder(key):
            warnings.append(f"passed over a file from {whose}, which was removed.")
        else:
            remedy = f"To admit it, run: tidelog peer add NAME --key {key}"
            warnings.append(f"passed over a file from a key that is not listed. {remedy}")
    for warning in warnings[:_NAMED]:
        say(f"warning: {warning}")
    if warnings[_NAMED:]:
        say(f"warning: passed over {len(warnings) - _NAMED:,} more.")


def _report(consignments: list[Consignment], via: str) -> None:
    for own in consignments:
        if size := own.writer.size:
            events = counted(own.events, "event")
            say(f"left {events} and a receipt for {own.peer.name} ({format_size(size)})")
        if own.left_out:
            events = counted(own.left_out, "more event")
            say(f"warning: no room for {events}. They wait here for the next trip.")
    if unserved := [own.peer.name for own in consignments if not own.writer.size]:
        raise InvalidConfigError(
            f"via: {via} has no room for anything for {', '.join(unserved):.300}. "
            "Make some, and run the command again."
        )

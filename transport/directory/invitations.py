"""Invitations in `tidelog.toml`. A join lists the peer and spends the use in one write."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from ...model.admission import Application, Inviter, admit, check_free
from ...model.errors import InvalidConfigError, TidelogError
from ...model.grants import Invitation, Peer, Roster
from .config import load_roster, load_settings, read_text, reload_roster, to_invitation
from .edits import Edit, editing, fields_of, save
from .keys import ensure_keys, format_key, parse_key
from .layout import NodeDirectory


def add_invitation(directory: NodeDirectory, invitation: Invitation) -> None:
    to_invitation(invitation.id, fields_of(invitation), "as given")
    directory.create()
    ensure_keys(directory)
    with editing(directory) as edit:
        if invitation.name is not None:
            inviter = load_settings(directory, {}).name
            check_free(load_roster(directory), inviter, invitation, invitation.name)
        edit.table("invitations")[invitation.id] = fields_of(invitation)
        edit.audit(
            "invitation_added", f"added invitation {invitation.id}", invitation=invitation.id
        )


def remove_invitation(directory: NodeDirectory, id: str) -> None:
    directory.require()
    with editing(directory) as edit:
        fields = edit.table("invitations").get(id)
        if not isinstance(fields, dict) or fields.get("removed"):
            # What was given is not repeated, since it may be the token.
            raise InvalidConfigError("no invitation has that id. See `tidelog invite list`.")
        fields["removed"] = True
        edit.audit("invitation_removed", f"removed invitation {id}", invitation=id)


def redeem(
    directory: NodeDirectory, inviter: Inviter, applications: Sequence[Application]
) -> list[Peer | TidelogError]:
    """Each peer that it returns is on disk."""
    outcomes: list[Peer | TidelogError] = []
    with directory.editing():
        roster, edit = reload_roster(directory), None
        for application in applications:
            try:
                peer = admit(roster, inviter, _with_plain_key(application), time.time())
            except TidelogError as error:
                outcomes.append(error)
                continue
            if not roster.peer(peer.key):
                edit = edit or Edit(read_text(directory))
                roster = _list(edit, roster, peer, application)
            outcomes.append(peer)
        if edit:
            save(directory, edit)
    return outcomes


def _with_plain_key(application: Application) -> Application:
    try:
        return application._replace(key=format_key(parse_key(application.key)))
    except ValueError:
        raise InvalidConfigError("key: the one to be listed is malformed.") from None


def _list(edit: Edit, roster: Roster, peer: Peer, application: Application) -> Roster:
    used = roster.invitation(application.invitation_key)
    assert used
    use = {peer.key: (peer.name, application.attempt or "")}
    edit.table("peers")[peer.name] = fields_of(peer)
    edit.table("invitations")[used.id].setdefault("joined", {})
    edit.table("invitations")[used.id]["joined"].update(use)
    message = f"{peer.name} joined with invitation {used.id}"
    edit.audit("peer_joined", message, peer=peer.name, key=peer.key, invitation=used.id)
    invitations = (
        replace(own, joined=own.joined | use) if own is used else own for own in roster.invitations
    )
    return replace(roster, peers=(*roster.peers, peer), invitations=tuple(invitations))

"""Who may join with an invitation, and under which name.

A name is filled into grants, so choosing one is choosing channels. It must not reach a channel that
is, or was, someone else's.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .errors import ConflictError, ForbiddenError, InvalidConfigError
from .filter import is_channel_pattern, may_overlap
from .grants import NAME, Invitation, Peer, Roster
from .units import format_time, to_the_second

_LONGEST_NAME = 64
_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9_-]{{0,{_LONGEST_NAME - 1}}}")
_ANY_NAME = "\0"
"""No pattern can single it out."""
_ASK = "Ask for a new one."


class Inviter(NamedTuple):
    name: str
    key: str


class Application(NamedTuple):
    invitation_key: str
    key: str
    name: str | None
    attempt: str | None


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidConfigError(
            f"name: {name!r:.80} is not up to {_LONGEST_NAME} letters, digits, '-' and '_', "
            "starting with a letter or digit."
        )


def name_from(key: str) -> str:
    return f"node-{key[:10]}"


def admit(roster: Roster, inviter: Inviter, application: Application, now: float) -> Peer:
    """The peer to list. If the roster has its key, this was a repeat, and spends no use."""
    key, invitation = application.key, roster.invitation(application.invitation_key)
    if invitation is None:
        raise ForbiddenError(f"the invitation was removed. {_ASK}")
    if peer := roster.peer(key):
        _check_repeat(invitation, peer, application)
        return peer
    if key == inviter.key or roster.former_holder(key):
        raise ForbiddenError(
            "this key was removed there, or is the inviter's own, and cannot join. "
            "Make another with `tidelog key --new`."
        )
    if invitation.state(now) == "spent":
        raise ForbiddenError(f"invitation {invitation.id} has no use left. {_ASK}")
    if invitation.state(now) == "expired":
        when = to_the_second(format_time(invitation.expires.timestamp()))
        raise ForbiddenError(
            f"invitation {invitation.id} expired at {when}, by the inviter's clock. {_ASK}"
        )
    if invitation.name and application.name not in (None, invitation.name):
        raise ConflictError(f"this invitation is for the name {invitation.name}. Omit --name.")
    name = invitation.name or application.name or name_from(key)
    check_free(roster, inviter.name, invitation, name)
    return invitation.peer(name, key)


def _check_repeat(invitation: Invitation, peer: Peer, application: Application) -> None:
    _, attempt = invitation.joined.get(peer.key, (None, None))
    if attempt is None or application.attempt not in (None, attempt):
        raise ConflictError(
            f"this key is already listed there, as {peer.name}. If this directory is a copy, as "
            "from an image that was booted, run `tidelog key --new`, and join again."
        )
    if application.name not in (None, peer.name):
        raise ConflictError(
            f"this key has joined as {peer.name}. To join under another name, "
            "run `tidelog key --new` first."
        )


def check_free(roster: Roster, inviter: str, invitation: Invitation, name: str) -> None:
    """Only an invitation that fixes a name can hand on what a removed peer of that name had."""
    check_name(name)
    granted = [
        (pattern.replace(NAME, name), pattern.replace(NAME, _ANY_NAME))
        for pattern in invitation.send + invitation.receive
        if NAME in pattern
    ]
    if not all(is_channel_pattern(own) for own, _ in granted):
        raise InvalidConfigError(f"name: {name} makes a channel's name too long.")
    claims = list(_claims(roster, invitation))
    former = {claim.pattern for claim in claims if claim.holder == name}
    is_heir = invitation.name == name
    if name in (inviter, *(peer.name for peer in roster.peers)):
        raise ConflictError(f"the name {name} is taken. Choose another with --name.")
    if not is_heir and any(claim.holder == name for claim in claims):
        raise ConflictError(
            f"the name {name} is kept for another device. Choose another with --name, "
            f"or ask for an invitation made with `--name {name}`."
        )
    for own, anyones in granted:
        for claim in () if is_heir and own in former else claims:
            is_clash = claim.pattern and may_overlap(own, claim.pattern)
            if is_clash and (claim.is_personal or not may_overlap(anyones, claim.pattern)):
                raise ConflictError(
                    f"the name {name} would grant {own}, which reaches a channel that is not its "
                    "own. Choose another with --name."
                )


class _Claim(NamedTuple):
    holder: str | None
    pattern: str
    """Empty for a claim to the name alone."""
    is_personal: bool = False
    """If not, it clashes only with a name that was chosen to reach it."""


def _claims(roster: Roster, asking: Invitation) -> Iterator[_Claim]:
    for invitation in roster.invitations:
        patterns = invitation.send + invitation.receive
        names = [name for name, _ in invitation.joined.values()]
        is_open = not invitation.removed and not invitation.joined and invitation.id != asking.id
        names += [invitation.name] if invitation.name and is_open else []
        if names or not invitation.removed:
            yield from (_Claim(None, own) for own in patterns if NAME not in own)
        for name in names:
            yield _Claim(name, "")
            yield from (_Claim(name, p.replace(NAME, name), True) for p in patterns if NAME in p)
    holders = [(peer.name, peer.send + peer.receive) for peer in roster.peers]
    holders += [(own.name, own.channels) for own in roster.removed if not own.client]
    for name, patterns in holders:
        yield _Claim(name, "")
        for pattern in patterns:
            # A wildcard without the peer's name, such as `readings.*`, is meant to span devices.
            if "*" not in pattern or name in re.split(r"[.*]", pattern):
                yield _Claim(name, pattern)

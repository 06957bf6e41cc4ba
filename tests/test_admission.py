"""Which names may be chosen, given what others were granted."""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tidelog.client import ConflictError
from tidelog.model.admission import Application, Inviter, admit
from tidelog.model.filter import may_overlap
from tidelog.model.grants import Invitation, Peer, Removed, Roster


def invitation(id, *patterns, **fields):
    return Invitation(
        id, id, "h:1", datetime.max.replace(tzinfo=UTC), 99, receive=patterns, **fields
    )


def joining(roster, id, name):
    return admit(roster, Inviter("hub", "hub"), Application(id, f"key-{name}", name, "0"), 0.0)


@pytest.mark.parametrize(
    ("pattern", "name", "others"),
    [
        ("c.{name}", "all", Roster(invitations=(invitation("j", "c.all"),))),
        ("c.{name}", "x", Roster(peers=(Peer("p", "k", send=("c.x",)),))),
        ("c.{name}", "x", Roster(removed=(Removed("k", "p", ("c.x",)),))),
        ("c.{name}*", "gw", Roster(peers=(Peer("gw7", "k", receive=("c.gw7",)),))),
        ("{name}.*", "c", Roster(peers=(Peer("gw7", "k", receive=("c.gw7.*",)),))),
        ("c.{name}", "a-b", Roster(invitations=(invitation("j", "c.{name}-b", name="a"),))),
        ("c.{name}", "a", Roster(invitations=(invitation("j", "d.{name}", name="a"),))),
    ],
)
def test_name_that_reaches_what_is_someone_elses_is_a_conflict(pattern, name, others):
    roster = replace(others, invitations=(invitation("i", pattern), *others.invitations))
    with pytest.raises(ConflictError):
        joining(roster, "i", name)
    assert joining(roster, "i", "free").receive == (pattern.replace("{name}", "free"),)


def test_peer_that_spans_the_fleet_blocks_no_name():
    archive = Peer("archive", "k", send=("c.*", "*"))
    roster = Roster((archive,), invitations=(invitation("i", "c.{name}"),))
    assert joining(roster, "i", "gw7").receive == ("c.gw7",)


PATTERNS = st.sampled_from(["a.{name}", "a.{name}*", "{name}.*", "a.{name}-b", "a.a-{name}", "a.b"])
NAMES = st.sampled_from(["a", "b", "a-b", "ab", "a-a", "b-b"])


@given(st.lists(PATTERNS, min_size=1, max_size=3), st.lists(st.tuples(st.integers(0, 2), NAMES)))
def test_no_two_joiners_share_a_channel_that_a_name_chose(patterns, applications):
    offered = [invitation(str(n), pattern) for n, pattern in enumerate(patterns)]
    peers, chosen = {}, []
    for n, name in applications:
        used = offered[n := n % len(offered)]
        try:
            peer = joining(Roster(tuple(peers.values()), (), (), tuple(offered)), used.id, name)
        except ConflictError:
            continue
        if name not in peers and "{name}" in used.receive[0]:
            assert not any(may_overlap(peer.receive[0], other) for other in chosen)
            chosen += peer.receive
        if name not in peers:
            peers[name] = peer
            offered[n] = replace(used, joined=used.joined | {peer.key: (name, "0")})

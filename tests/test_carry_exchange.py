"""Which carried files are believed, in every order that they can come."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tidelog.model.exchange import Exchange


class Side:
    def __init__(self):
        self.exchange, self.instance, self.history = Exchange(), 1, ()
        """`history` stands for what it holds: a restore cuts it back."""

    def write(self):
        self.exchange = self.exchange.wrote(self.instance, 0.0)
        self.history += (object(),)
        return self.exchange.written, self.exchange.echo, self.history

    def read(self, file):
        self.exchange, verdict = self.exchange.read(*file[:2], self.instance)
        return verdict

    def backup(self):
        return self.exchange, self.history

    def restart(self, backup=None):
        self.instance += 1
        self.exchange, self.history = backup or self.backup()


def test_two_sticks_that_always_cross_get_over_a_restore_though_the_peer_restarts_for_each():
    ours, peer = Side(), Side()
    backup = peer.backup()
    assert ours.read(peer.write()) == "current"
    peer.restart(backup)
    verdicts = []
    for _ in range(5):
        going, coming = ours.write(), peer.write()
        peer.read(going)
        peer.restart()
        verdicts.append(ours.read(coming))
    assert verdicts == ["doubtful", "doubtful", "current", "current", "current"]


def test_lineage_is_bounded_and_an_answer_is_believed_after_it_has_run_out():
    ours, peer = Side(), Side()
    ours.read(peer.write())
    peer.read(ours.write())
    for _ in range(50):
        peer.restart()
        file = peer.write()
    assert len(file[0]) == 16 and [ours.read(file), ours.read(file)] == ["current", "old"]


ACTS = st.sampled_from(["write", "answer", "read", "read", "backup", "restart", "restore", "link"])


@settings(max_examples=200)
@given(st.lists(st.tuples(ACTS, st.integers(0, 5)), min_size=15, max_size=40))
def test_no_file_is_believed_after_a_later_restore_has_shown_and_a_round_trip_always_is(acts):
    ours, peer = Side(), Side()
    going, coming, backups = [ours.write()], [], [peer.backup()]
    shown = []
    """The peer's instances and histories that have been seen here."""
    for act, pick in acts:
        if act == "write":
            going.append(ours.write())
        elif act == "answer":
            peer.read(going[pick % len(going)])
            coming.append(peer.write())
        elif act == "backup":
            backups.append(peer.backup())
        elif act in ("restart", "restore"):
            peer.restart(backups[pick % len(backups)] if act == "restore" else None)
        elif act == "link":
            ours.exchange = ours.exchange.met(peer.instance)
            shown.append((peer.instance, peer.history))
        elif coming:
            lineage, _, history = file = coming[-1 - pick % len(coming)]
            if ours.read(file) == "current":
                later = [own for instance, own in shown if instance > lineage[-1].instance]
                assert all(set(history) <= set(own) for own in later)
            shown.append((lineage[-1].instance, history))
    peer.read(ours.write())
    assert ours.read(peer.write()) == "current"

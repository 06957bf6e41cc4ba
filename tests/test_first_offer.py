"""What a lane says first to a peer whose bookmark holds."""

from tidelog.actors.link.holdings import Holdings
from tidelog.actors.link.lane import Lane, Pace
from tidelog.model.ranges import Inventory
from tidelog.transport.messages.internal.reader import SpansFound


def config(origin, start, stop):
    return Inventory.of([("config", origin, start, stop)])


def test_reconnect_does_not_name_what_each_earlier_life_of_a_writer_had_superseded():
    holdings = Holdings(None, None)
    for origin in range(1, 501):
        for own in (holdings.held, holdings.removed.held, holdings.superseded):
            own.update(config(origin, 1, 4))
    news = config(500, 4, 5)
    holdings.held.update(news)
    holdings.head = 1501

    lane = Lane("normal", lambda _: True, lambda _: True, Pace(ping_s=60))
    lane.hold_back(lane.start(holdings, 0), holdings, None)
    found = SpansFound(news, holdings.head)
    lane.resume(1497, found, holdings)
    lane.on_found(found, 0)
    notice = lane.notice(holdings.head, 0)
    assert (notice.offered, notice.superseded.spans) == (news, config(500, 1, 4))
    assert not notice.gone

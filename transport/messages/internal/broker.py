"""What any actor, or a command that reads the files, says to the broker."""

from typing import Literal

from ....model.state import End
from ..client import Message

Role = Literal["broker", "writer", "reader", "peer-link"]


class Join(Message, tag=40):
    """An actor's first message on a new connection to the broker."""

    role: Role
    at: float
    """By the machine's monotonic clock. A dead actor's message can arrive after its successor's."""


class Cancel(Message, tag=73):
    """Whoever made the request with this id has gone, so it needs no answer."""

    id: int


class GetCommittedEnd(Message, tag=65):
    pass


class CommittedEnd(Message, tag=66):
    end: End


BrokerMessage = Join | Cancel | GetCommittedEnd | CommittedEnd

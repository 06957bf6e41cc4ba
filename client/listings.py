"""Fetches long listings a page at a time, or whole from a node of release 1."""

from ..model.catalog import TypeStatus
from ..model.channels import ChannelRow
from ..model.consumers import ConsumerStatus
from ..transport.messages.catalog import GetCatalog, PageCatalog, Types
from ..transport.messages.client import Channels, PageChannels
from ..transport.messages.consumers import Consumers, GetConsumers, PageConsumers
from ..transport.messages.features import PAGES
from .protocol import Conversation, Flow

_PATIENCE_S = 60.0


def list_consumers(conversation: Conversation) -> Flow[list[ConsumerStatus]]:
    first = PageConsumers("") if (yield from conversation.offers(PAGES)) else GetConsumers()
    page = yield from conversation.request(first, Consumers, _PATIENCE_S)
    rows = page.consumers
    while page.more:
        page = yield from conversation.request(PageConsumers(rows[-1].name), Consumers, _PATIENCE_S)
        rows += page.consumers
    return rows


def list_channels(conversation: Conversation) -> Flow[list[ChannelRow]]:
    page = yield from conversation.request(PageChannels(""), Channels, _PATIENCE_S)
    rows = page.channels
    while page.more:
        page = yield from conversation.request(PageChannels(rows[-1].name), Channels, _PATIENCE_S)
        rows += page.channels
    return rows


def list_types(conversation: Conversation) -> Flow[list[TypeStatus]]:
    first = PageCatalog("") if (yield from conversation.offers(PAGES)) else GetCatalog()
    page = yield from conversation.request(first, Types, _PATIENCE_S)
    rows = page.types
    while page.more:
        page = yield from conversation.request(PageCatalog(rows[-1].type), Types, _PATIENCE_S)
        rows += page.types
    return rows

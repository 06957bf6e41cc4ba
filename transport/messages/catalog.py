"""What clients and a node say about the catalog."""

from ...model.catalog import EventType, TypeStatus
from .client import Message
from .features import PAGES


class SetType(Message, tag=26):
    name: str
    entry: EventType | None


class GetCatalog(Message, tag=27):
    pass


class PageCatalog(Message, tag=36):
    feature = PAGES

    after: str


class Types(Message, tag=28):
    types: list[TypeStatus]
    more: bool = False


CatalogMessage = SetType | GetCatalog | PageCatalog | Types

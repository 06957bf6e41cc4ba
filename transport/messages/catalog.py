"""What clients and a node say about the catalog."""

from ...model.catalog import EventType, TypeStatus
from .client import Message


class SetType(Message, tag=26):
    name: str
    entry: EventType | None


class GetCatalog(Message, tag=27):
    pass


class Types(Message, tag=28):
    types: list[TypeStatus]


CatalogRequest = SetType | GetCatalog
CatalogMessage = CatalogRequest | Types

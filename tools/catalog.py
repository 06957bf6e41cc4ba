"""`tidelog catalog`. The catalog can be changed while a node is stopped."""

import secrets

from ..model.batch import Control
from ..model.catalog import (
    CATALOG,
    EventType,
    TypeStatus,
    catalog_of,
    check_catalog_change,
)
from ..transport.directory.keys import ensure_keys
from ..transport.directory.layout import NodeDirectory
from ..transport.messages.catalog import GetCatalog, SetType, Types
from ..transport.messages.client import Done
from .access import ask, if_stopped, open_journal


def set_type(directory: NodeDirectory, type: str, entry: EventType | None) -> None:
    """With no entry, removes it."""
    if entry:
        directory.create()
        ensure_keys(directory)
    with if_stopped(directory, needs_journal=not entry) as stopped:
        if not stopped:
            ask(directory, SetType(type, entry), Done)
            return
        with open_journal(directory) as journal:
            check_catalog_change(journal.state, type, entry)
            control = Control.of(CATALOG, type, entry)
            journal.append(secrets.randbits(64), [control])
            journal.confirm()


def list_types(directory: NodeDirectory) -> list[TypeStatus]:
    with if_stopped(directory) as stopped:
        if not stopped:
            return ask(directory, GetCatalog(), Types).types
        with open_journal(directory) as journal:
            return catalog_of(journal.state)

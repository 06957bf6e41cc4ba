"""`tidelog catalog`. The catalog can be changed while a node is stopped."""

import secrets

from ...client import listings
from ...model.batch import Control
from ...model.catalog import (
    CATALOG,
    EventType,
    TypeStatus,
    check_catalog_change,
    type_rows,
)
from ...transport.directory.keys import ensure_keys
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.catalog import SetType
from ...transport.messages.client import Done
from ..common.access import ask, converse, if_stopped, open_journal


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
            return converse(directory, listings.list_types)
        with open_journal(directory) as journal:
            return [row for row in type_rows(journal.state, None) if row]

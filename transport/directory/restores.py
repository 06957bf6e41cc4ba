"""A restored directory cannot know who was removed since, so its first start says so."""

from contextlib import suppress

from ...model.errors import InvalidConfigError
from ...model.units import counted
from .config import load_roster
from .layout import NodeDirectory

_NAMED = 10


def restore_warning(directory: NodeDirectory) -> str | None:
    with suppress(OSError, InvalidConfigError):
        made, roster = (
            directory.backup_file.read_text(errors="replace")[:20],
            load_roster(directory),
        )
        names = [party.name for party in roster.peers] + [party.name for party in roster.clients]
        names += [f"invitation {own.id}" for own in roster.invitations if not own.removed]
        if names:
            some = ", ".join(names[:_NAMED]) + " and others" * (len(names) > _NAMED)
            return (
                f"this node was restored from a backup of {made}, and admits the "
                f"{counted(len(names), 'key')} that it did then: {some}. "
                "Any peer, client or invitation that was removed since is back. Remove it again"
            )
    return None

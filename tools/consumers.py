"""`tidelog consumer`."""

from ..transport.directory.layout import NodeDirectory
from ..transport.messages.client import Done
from ..transport.messages.consumers import ResetConsumer
from .access import ask
from .terminal import await_node


def reset_consumer(directory: NodeDirectory, name: str, after: str | None) -> None:
    """With no cursor, removes it."""
    await_node(directory)
    ask(directory, ResetConsumer(name, after), Done)

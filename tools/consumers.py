"""`tidelog consumer`."""

from ..transport.directory.layout import NodeDirectory
from ..transport.messages.client import Done
from ..transport.messages.consumers import ResetConsumer
from .access import ask
from .tables import print_listing
from .terminal import await_node, open_bus


def reset_consumer(directory: NodeDirectory, name: str, after: str | None) -> None:
    """With no cursor, removes it."""
    await_node(directory)
    ask(directory, ResetConsumer(name, after), Done)


def print_consumers(directory: NodeDirectory, as_json: bool) -> None:
    with open_bus(directory) as bus:
        columns = "name", "channel", "types", "subject", "lag", "cursor", "problem"
        print_listing(columns, bus.consumers(), as_json)

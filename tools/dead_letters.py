"""`tidelog dead`."""

from ..transport.directory.layout import NodeDirectory


def print_dead_letters(directory: NodeDirectory, name: str, as_json: bool) -> None:
    raise NotImplementedError


def retry_dead_letters(directory: NodeDirectory, name: str, id: str | None) -> None:
    raise NotImplementedError

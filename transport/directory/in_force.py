"""Where each setting comes from, and which the node was last started with.

Flags and variables are in no file, so each start leaves a record for `config show` and `backup`.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from ...model.settings import OPTIONS, Settings, parse_settings, settings_from_environment
from .config import host_name, settings_in_file
from .layout import NodeDirectory

Value = str | int | float | None


class Setting(Struct):
    value: Value
    source: str
    """`flag`, `variable`, `file` or `default`."""
    in_file: Value = None

    @property
    def is_passing(self) -> bool:
        """Whether a plain `tidelog start` would be without it."""
        return self.source in ("flag", "variable")


def resolve(directory: NodeDirectory, flags: Mapping[str, object]) -> dict[str, Setting]:
    in_file = settings_in_file(directory)
    layers = {
        "default": msgspec.structs.asdict(Settings(name=host_name())),
        "file": in_file,
        "variable": settings_from_environment(os.environ),
        "flag": parse_settings(flags, "as given"),
    }
    return {
        key: Setting(value, source, in_file.get(key))
        for source, values in layers.items()
        for key, value in values.items()
    }


def record(directory: NodeDirectory, settings: dict[str, Setting]) -> None:
    """A full disk must not stop a start, nor leave the record of an earlier one."""
    with suppress(OSError):
        _path(directory).write_bytes(msgspec.json.encode(settings))


def recorded(directory: NodeDirectory) -> dict[str, Setting] | None:
    with suppress(OSError, msgspec.DecodeError), directory.as_owner():
        settings = msgspec.json.decode(_path(directory).read_bytes(), type=dict[str, Setting])
        return settings if settings.keys() == OPTIONS.keys() else None
    return None


def current(directory: NodeDirectory) -> dict[str, Setting]:
    """Those of the node that runs, or else those that a start would have."""
    return (directory.is_locked() and recorded(directory)) or resolve(directory, {})


def unsaved(directory: NodeDirectory) -> dict[str, Value]:
    """What the last start had from flags and variables, unless the file has been changed since."""
    in_file = settings_in_file(directory)
    return {
        key: "none" if own.value is None else own.value
        for key, own in (recorded(directory) or {}).items()
        if own.is_passing and own.value != own.in_file == in_file.get(key)
    }


def _path(directory: NodeDirectory) -> Path:
    return directory.run / "settings.json"

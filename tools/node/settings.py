"""`tidelog config show`, `set` and `unset`."""

from ...model.settings import OPTIONS, check_known, parse_settings
from ...model.units import format_duration, format_exact_size, parse_duration
from ...transport.directory import in_force
from ...transport.directory.config import host_name, parse_text, read_text, settings_in_file
from ...transport.directory.edits import set_settings
from ...transport.directory.layout import NodeDirectory
from ..common.terminal import print_json, say


def show(directory: NodeDirectory, as_json: bool) -> None:
    directory.require()
    settings, in_file = in_force.current(directory), settings_in_file(directory)
    for key, setting in settings.items():
        if setting.in_file != in_file.get(key):
            setting.in_file = in_file.get(key)
            say(f"{key} was changed in the file after the node started. Restart the node.")
    if as_json:
        print_json(settings)
        return
    from ..common.tables import print_table

    rows = [(key, _as_typed(key, own.value), own.source) for key, own in settings.items()]
    print_table(("setting", "value", "from"), rows)


def _as_typed(key: str, value: in_force.Value) -> str:
    if isinstance(value, int | float) and OPTIONS[key].metavar == "TIME":
        short = format_duration(value)
        return (
            short if parse_duration(short) == value else f"{value:f}".rstrip("0").rstrip(".") + "s"
        )
    if isinstance(value, int) and value and OPTIONS[key].metavar == "SIZE":
        return format_exact_size(value).replace(" ", "").replace(",", "")
    return "none" if value is None else str(value)


def change(directory: NodeDirectory, key: str, value: str) -> None:
    key = key.replace("-", "_")
    parse_settings({key: value}, "as given")
    directory.create()
    set_settings(directory, {key: value})
    _tell(directory, key, f"set {key} to {value}")


def unset(directory: NodeDirectory, key: str) -> None:
    """It also takes out a misspelt one, which keeps the node from starting."""
    directory.require()
    written = parse_text(directory, read_text(directory)).get(key)
    if written is None or isinstance(written, dict):
        check_known(key := key.replace("-", "_"), OPTIONS, "as given")
    set_settings(directory, {key: host_name() if key == "name" else None})
    _tell(directory, key, f"unset {key}")


def _tell(directory: NodeDirectory, key: str, done: str) -> None:
    if not directory.is_locked():
        say(done)
    elif (setting := (in_force.recorded(directory) or {}).get(key)) and setting.is_passing:
        say(f"{done}. Restart the node without the {setting.source} that now overrides it")
    else:
        say(f"{done}. It holds once the node is restarted")

"""Changes `tidelog.toml`. An edit keeps comments, and is saved whole and valid, or not at all."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from msgspec import Struct

from ...model.audit import AuditRecord
from ...model.errors import InvalidConfigError
from ...model.grants import Peer
from .audit_file import append_rotating, audit_line
from .config import Party, Table, parse_text, read_text, to_party, to_policy, to_roster
from .keys import ensure_keys, format_key, parse_key
from .layout import NodeDirectory, replace_file


class Edit:
    def __init__(self, text: str) -> None:
        import tomlkit

        self.document: Any = tomlkit.parse(text)
        self.records: list[AuditRecord] = []
        """For the audit, once the edit is saved."""

    def table(self, name: Table) -> Any:
        import tomlkit

        table = self.document.setdefault(name, tomlkit.table(is_super_table=True))
        if not isinstance(table, dict):
            raise InvalidConfigError(f"{name} must be tables, as in [{name}.NAME].")
        return table

    def audit(self, kind: str, message: str, **details: str) -> None:
        self.records.append(AuditRecord(kind, message, {**details}))

    def add_party(self, party: Party) -> None:
        """Lists a peer or a client, in place of any that has the same name."""
        kind, key = "peer" if isinstance(party, Peer) else "client", _plain_key(party.key)
        table = self.table("peers" if isinstance(party, Peer) else "clients")
        if party.name in table and _plain_key(table[party.name].get("key")) != key:
            self._remember(kind, party.name, table[party.name])
        if (former := self.table("removed").get(key)) and (
            former.get("client", False) == (kind == "client")
        ):
            del self.table("removed")[key]
        table[party.name] = fields_of(party)
        self.audit(f"{kind}_added", f"added {kind} {party.name}", **{kind: party.name}, key=key)

    def remove_party(self, table: Table, name: str) -> None:
        kind = table.removesuffix("s")
        if (fields := self.table(table).pop(name, None)) is None:
            raise InvalidConfigError(f"no {kind} is named {name}. See `tidelog {kind} list`.")
        self._remember(kind, name, fields)

    def _remember(self, kind: str, name: str, fields: Any) -> None:
        """So that the key never joins again, and nobody else gets its channels by chance."""
        key = _plain_key(fields.get("key") if isinstance(fields, dict) else None)
        if key and kind == "peer":
            grants = (fields.get(own, ()) for own in ("send", "receive"))
            channels = [str(own) for some in grants if isinstance(some, list) for own in some]
            self.table("removed")[key] = {"name": name, "channels": list(dict.fromkeys(channels))}
        elif key:
            self.table("removed").setdefault(key, {"name": name, "client": True})
        self.audit(f"{kind}_removed", f"removed {kind} {name}", **{kind: name}, key=key)


def _plain_key(text: object) -> str:
    """Empty if it is none: removing a party is also how a bad table is mended."""
    with suppress(ValueError):
        return format_key(parse_key(text))
    return ""


def fields_of(listed: Struct) -> dict[str, Any]:
    """As its table has them. The first is the table's name."""
    fields = list(msgspec.structs.asdict(listed).items())[1:]
    return {
        key: value for key, value in fields if value not in (None, (), {}) and value is not False
    }


@contextmanager
def editing(directory: NodeDirectory) -> Iterator[Edit]:
    with directory.editing():
        parse_text(directory, text := read_text(directory))
        yield (edit := Edit(text))
        save(directory, edit)


def save(directory: NodeDirectory, edit: Edit) -> None:
    """The caller holds `directory.editing`."""
    text = edit.document.as_string()
    to_roster(directory, parse_text(directory, text))
    replace_file(directory.config_file, text.encode())
    if edit.records:
        with suppress(OSError):
            append_rotating(
                directory.audit_file, "".join(f"{audit_line(r)}\n" for r in edit.records)
            )


def set_settings(directory: NodeDirectory, values: Mapping[str, object]) -> None:
    """None unsets one."""
    with editing(directory) as edit:
        for key, value in values.items():
            if value is None:
                edit.document.pop(key, None)
            else:
                edit.document[key] = value


def remember_name(directory: NodeDirectory, name: str) -> None:
    if "name" not in parse_text(directory, read_text(directory)):
        with editing(directory) as edit:
            edit.document.setdefault("name", name)


def make_peer(
    name: str,
    key: str,
    address: str | None,
    channels: Sequence[str],
    send: Sequence[str],
    receive: Sequence[str],
    ping: str | float | None = None,
    linger: str | float | None = None,
    budget: Sequence[str] = (),
) -> Peer:
    """With no pattern of any kind, every channel is shared."""
    both = channels if channels or send or receive else ["*"]
    sent, received = (tuple(dict.fromkeys([*both, *own])) for own in (send, receive))
    return Peer(name, key, address, sent, received, ping, linger, tuple(budget))


def add_party(directory: NodeDirectory, party: Party) -> None:
    to_party(type(party), party.name, fields_of(party), "as given")
    directory.create()
    if parse_key(party.key) == ensure_keys(directory).public:
        raise InvalidConfigError(
            f"key: that is this node's own. Run `tidelog key` on {party.name}, and use its output."
        )
    with editing(directory) as edit:
        edit.add_party(party)


def remove_party(directory: NodeDirectory, table: Table, name: str) -> None:
    directory.require()
    with editing(directory) as edit:
        edit.remove_party(table, name)


def set_policy(directory: NodeDirectory, pattern: str, **fields: object) -> None:
    """Changes only the fields that are given. `none` clears one."""
    given = {name: value for name, value in fields.items() if value not in (None, ())}
    if not given:
        raise InvalidConfigError(
            f"channel {pattern}: say what to set, such as its age or priority."
        )
    for name, value in given.items():
        if isinstance(value, tuple) and "none" in value:
            if len(value) > 1:
                raise InvalidConfigError(f"channel {pattern}: its {name} is either none, or names.")
            given[name] = "none"
    if given.get("latest") is False:
        given["latest"] = "none"
    to_policy(
        pattern, {name: value for name, value in given.items() if value != "none"}, "as given"
    )
    directory.create()
    with editing(directory) as edit:
        policies = edit.table("channels")
        merged = {**policies.get(pattern, {}), **given}
        if kept := {name: value for name, value in merged.items() if value != "none"}:
            policies[pattern] = kept
        else:
            policies.pop(pattern, None)


def remove_policy(directory: NodeDirectory, pattern: str) -> None:
    directory.require()
    with editing(directory) as edit:
        if edit.table("channels").pop(pattern, None) is None:
            raise InvalidConfigError(f"no policy is set for {pattern}. See `tidelog channel list`.")

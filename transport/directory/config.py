"""`tidelog.toml`: settings, policies, and the keys that may connect. Edits keep comments."""

import os
import socket
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args

import msgspec

from ...model.errors import InvalidConfigError
from ...model.filter import NAME_RULE, is_channel_pattern, is_name
from ...model.grants import Peer, RemoteClient, Roster
from ...model.limits import MAX_PATTERNS, MAX_POLICIES
from ...model.policies import Policy, parse_policy
from ...model.settings import (
    Settings,
    check_known,
    parse_settings,
    settings_from_environment,
    split_address,
)
from ...model.terms import Terms
from .keys import ensure_keys, format_key, parse_key
from .layout import NodeDirectory, replace_file

Party = TypeVar("Party", Peer, RemoteClient)
Table = Literal["peers", "clients", "channels"]


def load_settings(directory: NodeDirectory, flags: Mapping[str, object]) -> Settings:
    """Flag beats variable beats file. The name of the first start is kept in the file."""
    overrides = settings_from_environment(os.environ) | parse_settings(flags, "as given")
    document = _parse(directory, _read(directory))
    _roster(directory, document)
    in_file = {key: value for key, value in document.items() if key not in get_args(Table)}
    values = parse_settings(in_file, f"in {directory.config_file}")
    values.setdefault("name", socket.gethostname() or "node")
    return Settings(**values | overrides)


def remember_name(directory: NodeDirectory, name: str) -> None:
    if "name" not in _parse(directory, _read(directory)):
        _edit(directory, lambda document: document.setdefault("name", name))


def load_roster(directory: NodeDirectory) -> Roster:
    return _roster(directory, _parse(directory, _read(directory)))


def reload_roster(directory: NodeDirectory) -> Roster:
    """For a node that runs, whose file has at least its name."""
    if not (document := _parse(directory, _read(directory))):
        raise InvalidConfigError(
            f"{directory.config_file} is missing or empty, so the last good one still holds."
        )
    return _roster(directory, document)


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
    """Lists a peer or a client, in place of any that has the same name."""
    table = "peers" if isinstance(party, Peer) else "clients"
    fields = {
        key: value
        for key, value in msgspec.structs.asdict(party).items()
        if value not in (None, ())
    }
    del fields["name"]
    _party(type(party), party.name, fields, "as given")
    directory.create()
    if parse_key(party.key) == ensure_keys(directory).public:
        raise InvalidConfigError(
            f"key: that is this node's own. Run `tidelog key` on {party.name}, and use its output."
        )

    def change(document: Any) -> None:
        import tomlkit

        document.setdefault(table, tomlkit.table(is_super_table=True))[party.name] = fields

    _edit(directory, change)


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
    _policy(pattern, {name: value for name, value in given.items() if value != "none"}, "as given")
    directory.create()
    ensure_keys(directory)

    def change(document: Any) -> None:
        import tomlkit

        policies = document.setdefault("channels", tomlkit.table(is_super_table=True))
        merged = {**policies.get(pattern, {}), **given}
        if kept := {name: value for name, value in merged.items() if value != "none"}:
            policies[pattern] = kept
        else:
            policies.pop(pattern, None)

    _edit(directory, change)


def remove_policy(directory: NodeDirectory, pattern: str) -> None:
    def change(document: Any) -> None:
        if pattern not in document.get("channels", ()):
            raise InvalidConfigError(f"no policy is set for {pattern}. See `tidelog channel list`.")
        del document["channels"][pattern]

    directory.require()
    _edit(directory, change)


def remove_party(directory: NodeDirectory, table: Table, name: str) -> None:
    def change(document: Any) -> None:
        if name not in document.get(table, ()):
            kind = table.removesuffix("s")
            raise InvalidConfigError(f"no {kind} is named {name}. See `tidelog {kind} list`.")
        del document[table][name]

    directory.require()
    _edit(directory, change)


def _edit(directory: NodeDirectory, change: Callable[[Any], object]) -> None:
    import tomlkit

    with directory.editing():
        text = _read(directory)
        _parse(directory, text)
        document = tomlkit.parse(text)
        change(document)
        text = tomlkit.dumps(document)
        _roster(directory, _parse(directory, text))
        replace_file(directory.config_file, text.encode())


def _read(directory: NodeDirectory) -> str:
    with directory.usable():
        try:
            data = directory.config_file.read_bytes()
        except FileNotFoundError:
            return ""
    try:
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise InvalidConfigError(
            f"{directory.config_file} is not text. Save it as UTF-8."
        ) from None


def _parse(directory: NodeDirectory, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidConfigError(
            f"{directory.config_file} is not valid TOML: {error}. "
            'Durations and sizes need quotes, as in write_timeout = "2s".'
        ) from None


def _roster(directory: NodeDirectory, document: dict[str, Any]) -> Roster:
    where = f"in {directory.config_file}"

    def listed(table: Table) -> dict[str, dict[str, Any]]:
        tables = document.get(table, {})
        if not isinstance(tables, dict) or not all(isinstance(f, dict) for f in tables.values()):
            raise InvalidConfigError(f"{table} ({where}) must be tables, as in [{table}.NAME].")
        return tables

    def parties(kind: type[Party], table: Table) -> tuple[Party, ...]:
        by_key: dict[str, Party] = {}
        for name, fields in listed(table).items():
            party = _party(kind, name, fields, where)
            if (other := by_key.setdefault(party.key, party)) is not party:
                raise InvalidConfigError(
                    f"key: {other.name} and {name} have the same one. "
                    "Remove either, or give one of them a new key with `tidelog key --new`."
                )
        return tuple(by_key.values())

    if len(listed("channels")) > MAX_POLICIES:
        raise InvalidConfigError(f"channels ({where}): at most {MAX_POLICIES:,} have a policy.")
    policies = tuple(_policy(*item, where) for item in listed("channels").items())
    return Roster(parties(Peer, "peers"), parties(RemoteClient, "clients"), policies)


def _policy(pattern: str, fields: dict[str, Any], where: str) -> Policy:
    label = f"channel {pattern} ({where})"
    for field, value in fields.items():
        if isinstance(value, dict):
            example = f'[channels."{pattern}.{field}"]'
            raise InvalidConfigError(f"{label}: a name with a dot needs quotes, as in {example}.")
        check_known(field, Policy.__struct_fields__[1:], f"of channel {pattern}, {where}")
    if not is_channel_pattern(pattern):
        raise InvalidConfigError(f"{label}: a pattern is {NAME_RULE}, and '*'.")
    try:
        return parse_policy(pattern, fields)
    except ValueError as error:
        raise InvalidConfigError(f"{label}: {error}.") from None


def _party(kind: type[Party], name: str, fields: dict[str, Any], where: str) -> Party:
    label = f"{'peer' if kind is Peer else 'client'} {name}"
    for field in fields:
        check_known(field, kind.__struct_fields__[1:], f"of {label}, {where}")
    try:
        if not is_name(name):
            raise ValueError(f"a name is {NAME_RULE}")
        if isinstance(fields.get("budget"), str):
            fields = fields | {"budget": [fields["budget"]]}
        party = msgspec.convert(fields | {"name": name}, kind)
        if isinstance(party, Peer):
            patterns = party.send + party.receive
            Terms.of(party)
            if party.address is not None:
                _check_dialable(party.address)
        else:
            patterns = party.read + party.write
            if party.subject == "":  # As from an unset shell variable. It must not mean "any".
                raise ValueError("its subject is empty")
        if len(patterns) > MAX_PATTERNS:
            raise ValueError(f"it has more than {MAX_PATTERNS} patterns")
        for pattern in patterns:
            if not is_channel_pattern(pattern):
                raise ValueError(f"{pattern!r} is not a channel name or pattern")
        return msgspec.structs.replace(party, key=format_key(parse_key(party.key)))
    except ValueError as error:
        raise InvalidConfigError(f"{label} ({where}): {error}.") from None


def _check_dialable(address: str) -> None:
    host, port = split_address(address)
    if host == "*" or port == 0:
        raise ValueError(f"{address} cannot be dialled. Give the host and port that it listens on")

"""Reads `tidelog.toml`: settings, policies, and the keys that may connect."""

import os
import socket
import tomllib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args

import msgspec

from ...model.errors import InvalidConfigError
from ...model.filter import NAME_RULE, is_channel_pattern, is_name
from ...model.grants import Invitation, Peer, RemoteClient, Removed, Roster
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
from .keys import format_key, parse_key
from .layout import NodeDirectory

Party = TypeVar("Party", Peer, RemoteClient)
Table = Literal["peers", "clients", "channels", "invitations", "removed"]


def load_settings(directory: NodeDirectory, flags: Mapping[str, object]) -> Settings:
    """Flag beats variable beats file. The name of the first start is kept in the file."""
    overrides = settings_from_environment(os.environ) | parse_settings(flags, "as given")
    values: dict[str, Any] = {"name": host_name()} | settings_in_file(directory)
    return Settings(**values | overrides)


def host_name() -> str:
    return socket.gethostname() or "node"


def settings_in_file(directory: NodeDirectory) -> dict[str, Any]:
    document = parse_text(directory, read_text(directory))
    to_roster(directory, document)
    in_file = {key: value for key, value in document.items() if key not in get_args(Table)}
    return parse_settings(in_file, f"in {directory.config_file}")


def load_roster(directory: NodeDirectory) -> Roster:
    return to_roster(directory, parse_text(directory, read_text(directory)))


def reload_roster(directory: NodeDirectory) -> Roster:
    """For a node that runs, whose file has at least its name."""
    if not (document := parse_text(directory, read_text(directory))):
        raise InvalidConfigError(
            f"{directory.config_file} is missing or empty, so the last good one still holds."
        )
    return to_roster(directory, document)


def read_text(directory: NodeDirectory) -> str:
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


def parse_text(directory: NodeDirectory, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidConfigError(
            f"{directory.config_file} is not valid TOML: {error}. "
            'Durations and sizes need quotes, as in write_timeout = "2s".'
        ) from None


def to_roster(directory: NodeDirectory, document: dict[str, Any]) -> Roster:
    where = f"in {directory.config_file}"

    def listed(table: Table) -> dict[str, dict[str, Any]]:
        tables = document.get(table, {})
        if not isinstance(tables, dict) or not all(isinstance(f, dict) for f in tables.values()):
            raise InvalidConfigError(f"{table} ({where}) must be tables, as in [{table}.NAME].")
        return tables

    def parties(kind: type[Party], table: Table) -> tuple[Party, ...]:
        by_key: dict[str, Party] = {}
        for name, fields in listed(table).items():
            party = to_party(kind, name, fields, where)
            if (other := by_key.setdefault(party.key, party)) is not party:
                raise InvalidConfigError(
                    f"key: {other.name} and {name} have the same one. "
                    "Remove either, or give one of them a new key with `tidelog key --new`."
                )
        return tuple(by_key.values())

    if len(listed("channels")) > MAX_POLICIES:
        raise InvalidConfigError(f"channels ({where}): at most {MAX_POLICIES:,} have a policy.")
    policies = tuple(to_policy(*item, where) for item in listed("channels").items())
    return Roster(
        parties(Peer, "peers"),
        parties(RemoteClient, "clients"),
        policies,
        tuple(to_invitation(*item, where) for item in listed("invitations").items()),
        tuple(_removed(*item, where) for item in listed("removed").items()),
    )


def to_invitation(id: str, fields: dict[str, Any], where: str) -> Invitation:
    label = f"invitation {id} ({where})"
    for field in fields:
        check_known(field, Invitation.__struct_fields__[1:], f"of invitation {id}, {where}")
    try:
        invitation = msgspec.convert(fields | {"id": id}, Invitation)
        _check_dialable(invitation.address)
        parse_key(invitation.key)
        _check_grants(invitation.peer("NAME", invitation.key))
    except ValueError as error:
        raise InvalidConfigError(f"{label}: {error}.") from None
    return invitation


def _removed(key: str, fields: dict[str, Any], where: str) -> Removed:
    try:
        return msgspec.convert(fields | {"key": key}, Removed)
    except ValueError as error:
        raise InvalidConfigError(f"removed key {key} ({where}): {error}.") from None


def to_policy(pattern: str, fields: dict[str, Any], where: str) -> Policy:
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


def to_party(kind: type[Party], name: str, fields: dict[str, Any], where: str) -> Party:
    label = f"{'peer' if kind is Peer else 'client'} {name}"
    for field in fields:
        check_known(field, kind.__struct_fields__[1:], f"of {label}, {where}")
    try:
        if not is_name(name):
            raise ValueError(f"a name is {NAME_RULE}")
        if isinstance(fields.get("budget"), str):
            fields = fields | {"budget": [fields["budget"]]}
        party = msgspec.convert(fields | {"name": name}, kind)
        _check_grants(party)
        return msgspec.structs.replace(party, key=format_key(parse_key(party.key)))
    except ValueError as error:
        raise InvalidConfigError(f"{label} ({where}): {error}.") from None


def _check_grants(party: Peer | RemoteClient) -> None:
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


def _check_dialable(address: str) -> None:
    host, port = split_address(address)
    if host == "*" or port == 0:
        raise ValueError(f"{address} cannot be dialled. Give the host and port that it listens on")

"""A node's settings, and how text from a file, a variable or a flag becomes one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from .errors import InvalidConfigError
from .limits import KIB, MAX_BATCH_BYTES, MAX_NAME_LENGTH, MIB
from .units import format_size, parse_duration, parse_size


class Settings(Struct, frozen=True):
    """Durations are in seconds, and sizes in bytes."""

    name: str = "node"
    listen: str | None = None
    write_timeout: float = 2.0
    queue_size: int = 32 * MIB
    cache_size: int = 32 * MIB
    cache_age: float = 300.0
    dedup_ids: int = 1_000_000
    segment_size: int = 64 * MIB
    segment_age: float = 600.0
    retention_age: float | None = None
    retention_size: int | None = None
    max_event_size: int = MIB
    max_batch_size: int = 16 * MIB
    catalog: str = "open"


def split_address(address: object) -> tuple[str, int]:
    """The host and port of `HOST:PORT`. An IPv6 host stands in brackets."""
    host, _, port = str(address).rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    elif ":" in host:
        host = ""
    plain = host == "*" or (host.isascii() and all(c.isalnum() or c in ".-_:%" for c in host))
    if not (host and plain and port.isdecimal() and int(port) < 65536):
        raise ValueError(f"{address!r} is not an address such as 127.0.0.1:7400")
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _address(value: object) -> str:
    return join_address(*split_address(value))


def _name(value: object) -> str:
    if isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable():
        return value
    raise ValueError(f"{value!r} is not a name of 1 to {MAX_NAME_LENGTH} printable characters")


def _count(value: object) -> int:
    digits = str(value).replace(",", "").replace("_", "")
    if not digits.isdecimal():
        raise ValueError(f"{value!r} is not a whole number")
    return int(digits)


def _period(value: object) -> float:
    if not (seconds := parse_duration(value)):
        raise ValueError("it must be longer than zero")
    return seconds


def _size(least: int, most: int = 1 << 60) -> Callable[[object], int]:
    def parse(value: object) -> int:
        size = parse_size(value)
        if size < least:
            raise ValueError(f"it must be at least {format_size(least)}")
        if size > most:
            raise ValueError(f"it must be at most {format_size(most)}")
        return size

    return parse


def _optional(parse: Callable[[object], object]) -> Callable[[object], object]:
    return lambda value: None if value in (None, "", "none") else parse(value)


def _catalog(value: object) -> object:
    if value not in ("open", "strict"):
        raise ValueError(f"{value!r} is neither open nor strict")
    return value


@dataclass(frozen=True, slots=True)
class Option:
    parse: Callable[[object], object]
    metavar: str
    help: str


OPTIONS = {
    "name": Option(_name, "NAME", "This node's name. [default: the host's]"),
    "listen": Option(_optional(_address), "HOST:PORT", "Accept peers and clients here."),
    "write_timeout": Option(_period, "TIME", "Reject a write that takes longer. [default: 2s]"),
    "queue_size": Option(_size(1), "SIZE", "What may wait for the disk. [default: 32MiB]"),
    "cache_size": Option(_size(0), "SIZE", "Recent events kept in memory. [default: 32MiB]"),
    "cache_age": Option(parse_duration, "TIME", "How long they stay there. [default: 5m]"),
    "dedup_ids": Option(_count, "N", "How many given ids are remembered. [default: 1000000]"),
    "segment_size": Option(_size(KIB, 1024 * MIB), "SIZE", "Roll at this size. [default: 64MiB]"),
    "segment_age": Option(_period, "TIME", "Roll at this age. [default: 10m]"),
    "retention_age": Option(_optional(_period), "TIME", "Remove events older than this."),
    "retention_size": Option(_optional(_size(KIB)), "SIZE", "Keep the journal below this."),
    "max_event_size": Option(_size(1, MAX_BATCH_BYTES), "SIZE", "Largest event. [default: 1MiB]"),
    "max_batch_size": Option(_size(1, MAX_BATCH_BYTES), "SIZE", "Largest batch. [default: 16MiB]"),
    "catalog": Option(_catalog, "open|strict", "Strict refuses unlisted types. [default: open]"),
}


def check_known(key: str, known: Collection[str], where: str) -> None:
    if key not in known:
        from difflib import get_close_matches

        nearest = get_close_matches(key, known, n=1, cutoff=0)[0]
        raise InvalidConfigError(f"{key} ({where}) is not a setting. Did you mean {nearest}?")


def parse_settings(values: Mapping[str, object], where: str) -> dict[str, Any]:
    """Checks and converts `values`. `where` says in an error where they came from."""
    parsed = {}
    for key, value in values.items():
        check_known(key, OPTIONS, where)
        try:
            parsed[key] = OPTIONS[key].parse(value)
        except ValueError as error:
            raise InvalidConfigError(f"{key} ({where}): {error}.") from None
    return parsed


def settings_from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for key in OPTIONS:
        variable = f"TIDELOG_{key.upper()}"
        if environment.get(variable):
            parsed |= parse_settings({key: environment[variable]}, f"from {variable}")
    return parsed

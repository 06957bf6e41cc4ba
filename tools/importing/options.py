"""How an import was asked for."""

import re
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

from msgspec import Struct

from ...model.errors import InvalidConfigError

_DELIMITER = re.compile(r'\\t|(?!["\r\n])[\x01-\x7f]')


class Options(Struct, frozen=True, kw_only=True):
    """The flags of `publish --file`. A `*_field` names where each row holds that attribute."""

    format: str | None = None
    type: str | None = None
    source: str | None = None
    id_field: str | None = None
    type_field: str | None = None
    subject_field: str | None = None
    time_field: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    skip_rows: int | None = None
    day_first: bool | None = None
    timezone: str | None = None
    rejects: str | None = None
    ttl: float | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
            self.zone()
        except (LookupError, ValueError, OSError) as error:
            known = "--encoding takes the like of cp1252, and --timezone of Asia/Tokyo or +09:00."
            raise InvalidConfigError(f"{error}. {known}") from None
        if self.delimiter is not None and not _DELIMITER.fullmatch(self.delimiter):
            raise InvalidConfigError(r"--delimiter takes one ASCII sign, such as ';' or '\t'.")
        if self.delimiter and self.format not in (None, "csv"):
            raise InvalidConfigError(f"--delimiter does not go with --format {self.format}.")
        if self.time_field is None and (self.timezone or self.day_first is not None):
            raise InvalidConfigError("--timezone, --day-first and --month-first need --time-field.")
        is_for_rows = self.fields() or self.encoding or self.skip_rows or self.rejects
        if self.format == "bytes" and is_for_rows:
            raise InvalidConfigError("--format bytes has no rows. Leave out the flags for them.")

    def zone(self) -> tzinfo | None:
        if self.timezone and self.timezone[0] in "+-":
            return datetime.strptime(self.timezone, "%z").tzinfo
        return ZoneInfo(self.timezone) if self.timezone else None

    def fields(self) -> list[str]:
        named = self.id_field, self.type_field, self.subject_field, self.time_field
        return [field for field in named if field is not None]

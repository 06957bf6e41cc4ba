"""How an import was asked for."""

from msgspec import Struct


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

    def fields(self) -> list[str]:
        named = self.id_field, self.type_field, self.subject_field, self.time_field
        return [field for field in named if field is not None]

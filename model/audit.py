"""Records of what a node did that its owner may need to know."""

from collections.abc import Callable

from msgspec import Struct

Detail = str | int | float | bool | None


class AuditRecord(Struct, tag=70, array_like=True):
    kind: str
    message: str
    details: dict[str, Detail] = {}


Audit = Callable[[AuditRecord], None]

"""How a server is named, and how a bridge proves who it is."""

import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...model.errors import InvalidConfigError
from ..common.terminal import say

PASSWORD_VARIABLE = "TIDELOG_BRIDGE_PASSWORD"

_NEXT_URL = re.compile(r",\s*(?=[a-z]+://)")


@dataclass(frozen=True, slots=True)
class Server:
    scheme: str
    host: str
    port: int
    path: str = ""
    user: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    """Both as they were written, which may be percent-encoded."""

    @property
    def may_be_encoded(self) -> bool:
        return "%" in f"{self.user}{self.password}"

    def login(self, decodes: bool) -> tuple[str | None, str | None]:
        user, password = (
            unquote(own) if own and decodes else own for own in (self.user, self.password)
        )
        return user, password

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"


def parse_servers(text: str, ports: Mapping[str, int]) -> list[Server]:
    """`ports` has each scheme's default, and the default scheme first.

    A password may hold any character, so the last `@` ends it, and no error repeats the URL.
    """
    servers, default = [], next(iter(ports))
    try:
        for url in _NEXT_URL.split(text.strip()):
            named = re.match(r"([a-zA-Z]+)://", url)
            scheme = named[1].lower() if named else default
            login, _, places = url[named.end() if named else 0 :].rpartition("@")
            user, colon, password = login.partition(":")
            for place in (urlsplit(f"//{own.strip()}") for own in places.split(",")):
                host = (place.hostname or "").encode("idna").decode()
                if not host or scheme not in ports:
                    raise ValueError
                port, path = place.port or ports[scheme], place.path.rstrip("/")
                servers.append(
                    Server(scheme, host, port, path, user or None, password if colon else None)
                )
    except ValueError:
        raise InvalidConfigError(
            f"the server's URL should be like {default}://HOST:{ports[default]}, "
            f"and start with {' or '.join(f'{scheme}://' for scheme in ports)}."
        ) from None
    return servers


@dataclass(frozen=True, slots=True)
class Security:
    password_file: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    def password(self) -> str | None:
        if self.password_file is None:
            return os.environ.get(PASSWORD_VARIABLE) or None
        try:
            password = Path(self.password_file).read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8")
            raise InvalidConfigError(
                f"password-file: cannot read {self.password_file}: {reason}."
            ) from None
        if not password or "\n" in password:
            raise InvalidConfigError(f"password-file: {self.password_file} must hold one line.")
        return password

    def tls(self, is_asked_for: bool) -> ssl.SSLContext | None:
        if self.tls_key and not self.tls_cert:
            say("warning: --tls-key is not used without --tls-cert")
        if not (is_asked_for or self.tls_ca or self.tls_cert):
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            raise InvalidConfigError(f"a TLS file cannot be used: {error}.") from None
        return context


def tls_failure(server: Server, error: object) -> InvalidConfigError:
    return InvalidConfigError(f"TLS with {server} failed: {error}. Check the --tls flags.")

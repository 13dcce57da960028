"""Who may use a daemon: its tokens, and its TLS."""

import base64
import hmac
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gemmtune.core.errors import InputError, first_line
from gemmtune.core.tokens import is_loopback, may_carry_token
from gemmtune.workloads.files import naming, read_text

LEAST_TOKEN, MOST_TOKEN = 16, 1024

Right = Literal["read", "write"]


@dataclass(frozen=True)
class Access:
    """A daemon's tokens, and what protects them on the network.

    With no token, whoever reaches the port may do anything. `tls` is a certificate and its key.
    `trusted_network` says that a proxy or a private network stands in for TLS.
    """

    read_token: str | None = field(default=None, repr=False)
    write_token: str | None = field(default=None, repr=False)
    tls: tuple[Path, Path] | None = None
    trusted_network: bool = False

    def __post_init__(self) -> None:
        if self.read_token and self.read_token == self.write_token:
            raise InputError("the read and the write token are equal: give each its own")
        if self.tls:
            _check_tls(*self.tls)

    @property
    def has_token(self) -> bool:
        return bool(self.read_token or self.write_token)

    def check_address(self, host: str, address: str) -> None:
        """Raise `InputError` unless it is safe to listen at `address`, which is `host`'s."""
        if not (self.has_token or is_loopback(address)):
            raise InputError(
                f"{host} is not loopback, so the daemon needs a token: set GEMMTUNE_WRITE_TOKEN, "
                "or give --write-token-file"
            )
        if not may_carry_token(address, tls=bool(self.tls), trusted_network=self.trusted_network):
            raise InputError(
                f"{host} is not loopback, so tokens would cross the network in the clear: give "
                "--tls-cert, or --trusted-network if a proxy or a private network protects them"
            )

    def right_of(self, authorization: str | None) -> Right | None:
        """The right that this Authorization header grants, or `None` for no access."""
        if not self.has_token:
            return "write"
        offered = _offered(authorization or "")
        if self.write_token and hmac.compare_digest(offered, self.write_token.encode()):
            return "write"
        if self.read_token and hmac.compare_digest(offered, self.read_token.encode()):
            return "read"
        return None


def token_of(right: Right, path: Path | None) -> str | None:
    """The token in a file, or else in the environment. `ps` would show one in a flag."""
    source = f"GEMMTUNE_{right.upper()}_TOKEN"
    text = os.environ.get(source, "")
    if path is not None:
        source = str(path)
        with naming(f"the {right} token {path}"):
            text = read_text(path, 1 << 20, may_be_empty=True)
    elif not text.strip():
        return None
    if not re.fullmatch(f"[!-~]{{{LEAST_TOKEN},{MOST_TOKEN}}}", text.strip()):
        raise InputError(
            f"the token in {source} must be {LEAST_TOKEN} to {MOST_TOKEN} ASCII characters with no "
            "space: `openssl rand -hex 32` makes one"
        )
    return text.strip()


def _offered(authorization: str) -> bytes:
    """The token in a Bearer or Basic Authorization header."""
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "basic":  # all that a browser can send: any user, and the token
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode() if scheme.lower() == "bearer" else b""


def _check_tls(certificate: Path, key: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"cannot use the certificate {certificate} with the key {key} ({first_line(error)}): "
            "give PEM files that belong together, with no passphrase"
        ) from None

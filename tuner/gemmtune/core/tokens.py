"""The one rule on where a token may travel, for the daemon and all of its clients.

A token may go over TLS, over loopback, or over a network that the user has declared trusted. The
rule looks only at the first hop, so a client must follow no redirect and use no HTTP proxy.
"""

import functools
import ipaddress
from urllib.parse import urlsplit

from gemmtune.core import settings
from gemmtune.core.errors import InputError


@functools.lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Whether `host` is `localhost` or a loopback address. No name is resolved."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def may_carry_token(host: str, *, tls: bool, trusted_network: bool) -> bool:
    """Whether a connection to or from `host` keeps a token from those who can see the network."""
    return tls or trusted_network or is_loopback(host)


def authorization(url: str) -> dict[str, str]:
    """The header that carries `GEMMTUNE_TOKEN` to the daemon at `url`; empty if there is no token.

    Raises `InputError` if the token, or a password in the URL, must not be sent there. It opens no
    connection, so call it first.
    """
    token = settings.token()
    if token and not (token.isascii() and token.isprintable()):
        raise InputError("GEMMTUNE_TOKEN is not a token: it must be printable ASCII")
    has_scheme = "://" in url
    parts = urlsplit(url if has_scheme else f"//{url}")
    if token or parts.password:
        secret = "GEMMTUNE_TOKEN" if token else "the password in the daemon's URL"
        host, trusted = parts.hostname or "", settings.trusted_network()
        if not may_carry_token(host, tls=parts.scheme == "https", trusted_network=trusted):
            raise InputError(
                f"{secret} would cross the network to {host} in the clear: use https://, or set "
                "GEMMTUNE_TRUSTED_NETWORK=1 if a proxy or a private network protects it"
            )
        # Even on loopback, where the port may be a TLS daemon's or the end of a plain tunnel.
        if not (has_scheme or trusted):
            raise InputError(
                f"the daemon's URL does not say whether to encrypt {secret}: begin it with "
                "https:// or http://"
            )
    return {"Authorization": f"Bearer {token}"} if token else {}

"""Parses the URLs of SMTP servers and OIDC providers, and email addresses.

No error message includes its input, which may contain a password.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from email.headerregistry import Address
from urllib.parse import unquote, urlsplit

_DEFAULT_PORTS = {"smtp": 587, "smtps": 465, "smtp+plain": 25}
_ATOM_PATTERN = r"[A-Za-z0-9_%+'=&~-]+"
_DOMAIN_LABEL_PATTERN = r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
_MAILBOX_PATTERN = re.compile(
    rf"{_ATOM_PATTERN}(\.{_ATOM_PATTERN})*@{_DOMAIN_LABEL_PATTERN}(\.{_DOMAIN_LABEL_PATTERN})*"
)


@dataclass(frozen=True)
class MailServer:
    scheme: str
    host: str
    port: int
    user: str
    password: str = field(repr=False)


def parse_smtp_url(url: str) -> MailServer:
    with suppress(ValueError, KeyError):
        parts = urlsplit(url)
        default_port = _DEFAULT_PORTS[parts.scheme]
        host = (parts.hostname or "").encode("idna").decode()
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        extra_parts = parts.path.strip("/") or parts.query or parts.fragment
        if host and not extra_parts and (user + password).isascii():
            return MailServer(parts.scheme, host, parts.port or default_port, user, password)
    raise ValueError(
        "must be smtp://USER:PASSWORD@HOST:PORT for STARTTLS, smtps://... for TLS or "
        "smtp+plain://... for neither, with any user and password in percent-encoded ASCII"
    )


def is_mailbox(text: str) -> bool:
    """Return whether `text` is an address that needs no quoting in a header or SMTP command."""
    return len(text) <= 254 and _MAILBOX_PATTERN.fullmatch(text) is not None


def parse_sender_address(sender: str) -> Address:
    match = re.fullmatch(r"(.*)<(.*)>", sender.strip())
    name, mailbox = match.groups() if match else ("", sender.strip())
    if not (is_mailbox(mailbox) and name.isprintable()):
        raise ValueError("must be like board@example.org or Our Challenge <board@example.org>")
    return Address(name.strip(' "') or "Motionboard", addr_spec=mailbox)


def is_secure_url(url: str) -> bool:
    """Return whether `url` uses HTTPS, or HTTP on the loopback interface."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_loopback = parts.hostname in ("localhost", "127.0.0.1", "::1")
        schemes = ("https", "http") if is_loopback else ("https",)
        return parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    return False

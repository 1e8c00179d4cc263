"""Sends plain-text mail through the host's SMTP server."""

import logging
import re
import smtplib
import ssl
from contextlib import closing, suppress
from email import policy, utils
from email.message import EmailMessage
from urllib.parse import urlsplit

from motionboard.evaluator.errors import MotionboardError, NotFound
from motionboard.store.errors import InvalidInput
from motionboard.store.site import Site
from motionboard.store.urls import MailServer, parse_sender_address, parse_smtp_url

_TIMEOUT_S = 10
# A server also rejects a recipient for the host's own faults, such as a missing log-in. So only a
# reply that blames the mailbox, by its RFC 3463 status or in words, is permanent.
_MAILBOX_ERROR = re.compile(
    rb"^5\.(1\.([1-46]|10)|2\.[12])\b|(no such|unknown|invalid) (user|mailbox|recipient)"
    rb"|(user|mailbox|recipient) (unknown|unavailable|not found)",
    re.IGNORECASE,
)
_SENDER_ERROR = re.compile(rb"\bsender (address|verify)", re.IGNORECASE)

_log = logging.getLogger(__name__)


class MailDelayed(MotionboardError):
    """A temporary failure: the server may accept the message later."""


class MailRefused(InvalidInput):
    """A permanent failure: the server rejects the recipient."""


class _MailboxError(smtplib.SMTPResponseException):
    """A permanent reply that blames the recipient's mailbox."""


def require_mail(site: Site) -> None:
    if not site.settings.smtp_url:
        raise NotFound("This site sends no mail.")


def send_mail(
    site: Site, recipient: str, subject: str, text: str, data_timeout_s: float = 60
) -> None:
    """Send `text` to `recipient`, or raise `MailDelayed` or `MailRefused`.

    `subject` must not contain user input, since mail clients decode encoded words in it.
    `data_timeout_s` applies to the DATA command, during which a server may scan the message.
    """
    settings = site.settings
    assert settings.smtp_url and settings.mail_from
    sender = parse_sender_address(settings.mail_from)
    server = parse_smtp_url(settings.smtp_url.get_secret_value())
    message = EmailMessage(policy.SMTP.clone(cte_type="7bit", max_line_length=998))
    message["From"], message["To"], message["Subject"] = sender, recipient, subject
    message["Date"] = utils.formatdate(usegmt=True)
    message["Message-ID"] = utils.make_msgid(domain=sender.domain)
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(f"{text}\n\n-- \nMotionboard at {settings.build_url('')}\n")
    try:
        _deliver_message(server, urlsplit(settings.build_url("")).hostname, message, data_timeout_s)
    except OSError as error:
        # The reply's text is not logged, since it may contain an address or a password.
        reply = error if isinstance(error, smtplib.SMTPResponseException) else None
        cause = f"{type(reply).__name__} {reply.smtp_code}" if reply else repr(error)
        _log.warning("%s:%d did not take a mail: %s", server.host, server.port, cause)
        if isinstance(error, _MailboxError):
            raise MailRefused("The mail server refuses mail to this address.") from None
        raise MailDelayed("Mail cannot be sent just now. Try again later.") from None


def _deliver_message(
    server: MailServer, local_hostname: str | None, message: EmailMessage, data_timeout_s: float
) -> None:
    arguments = server.host, server.port, local_hostname
    connection = (
        smtplib.SMTP_SSL(*arguments, timeout=_TIMEOUT_S, context=ssl.create_default_context())
        if server.scheme == "smtps"
        else smtplib.SMTP(*arguments, timeout=_TIMEOUT_S)
    )
    with closing(connection):
        if server.scheme == "smtp":
            connection.starttls(context=ssl.create_default_context())
        if server.user:
            connection.login(server.user, server.password)
        connection.ehlo_or_helo_if_needed()
        _check_reply(*connection.mail(message["From"].addresses[0].addr_spec), is_about_sender=True)
        _check_reply(*connection.rcpt(str(message["To"])))
        assert connection.sock
        connection.sock.settimeout(data_timeout_s)
        _check_reply(*connection.data(message.as_bytes()))
        connection.sock.settimeout(_TIMEOUT_S)
        # The message is accepted, so a failed QUIT must not cause a retry.
        with suppress(OSError):
            connection.quit()


def _check_reply(code: int, text: bytes, *, is_about_sender: bool = False) -> None:
    if 200 <= code < 300:
        return
    blames_sender = is_about_sender or _SENDER_ERROR.search(text)
    if code >= 500 and _MAILBOX_ERROR.search(text) and not blames_sender:
        raise _MailboxError(code, text)
    raise smtplib.SMTPResponseException(code, text)

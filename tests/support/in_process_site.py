"""A site served from the tests' own process, so that each test can choose its settings."""

import email
import email.policy
import itertools
import re
import socket
import threading
from contextlib import contextmanager

import httpx2
import pytest
import uvicorn
from aiosmtpd.controller import Controller
from argon2 import PasswordHasher
from sqlalchemy import delete, select

from benchmarks.stack import find_free_port, is_responding, wait_until
from motionboard.app.application import create_app
from motionboard.store import audit
from motionboard.store.accounts import password_hashing, users
from motionboard.store.settings import Settings
from motionboard.store.tables import Base, Job, PendingNotification, RateLimitCounter
from tests.support.servers import BACKENDS, PASSWORD, Account, create_installation

on_sqlite = pytest.mark.parametrize("in_process_server", ["embedded"], indirect=True)
on_postgres = pytest.mark.parametrize("in_process_server", ["postgres"], indirect=True)

_name_counter = itertools.count(1)


@contextmanager
def serve_in_thread(installation):
    """Serve `installation` without a worker, which starts faster than a server process."""
    config = uvicorn.Config(create_app(installation.site), port=installation.port, log_config=None)
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    try:
        wait_until(lambda: is_responding(f"{installation.url}/healthz"))
        yield installation
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module", params=BACKENDS)
def in_process_server(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    with (
        create_installation(request, request.param, directory) as installation,
        serve_in_thread(installation),
    ):
        yield installation


@pytest.fixture
def workerless_site(stopped_site):
    """`stopped_site` served from this process, for tests that start their own workers."""
    with serve_in_thread(stopped_site):
        yield stopped_site


@pytest.fixture
def site(in_process_server, monkeypatch):
    """A site with no worker, empty rate-limit counters and cheap password hashing."""
    monkeypatch.setattr(password_hashing, "_hasher", PasswordHasher(1, 8, 1))
    original_settings = in_process_server.site.settings
    yield in_process_server
    in_process_server.site.settings = original_settings
    with in_process_server.site.begin_transaction() as session:
        for table in RateLimitCounter, PendingNotification, Job:
            session.execute(delete(table))


def override_settings(site, **settings):
    site.site.settings = Settings(**dict(site.site.settings) | settings)


def generate_user_name():
    return f"person{next(_name_counter)}"


def create_visitor(site, host):
    """Return an anonymous client whose source address is 127.0.0.`host`."""
    visitor, transport = Account(site), httpx2.HTTPTransport(False, local_address=f"127.0.0.{host}")
    visitor.http = httpx2.Client(base_url=site.url, transport=transport, timeout=60)
    return visitor


def log_in(browser, name, password=PASSWORD):
    return browser.http.post("/login", data={"username": name, "password": password})


def create_logged_in_client(site, name, password=PASSWORD):
    log_in(browser := Account(site), name, password)
    return browser


def get_user_name(account):
    return account.call_api("GET", "/me").json().get("name")


def get_account_user(site, account):
    return users.get_user(site.site, account.name)


def list_audit_actions(site, subject):
    """Return (admin, action) for each audit event about `subject`, oldest first."""
    events = audit.list_events(site.site, containing=subject, limit=1000)
    return [(event.admin, event.action) for event in reversed(events) if event.subject == subject]


def find_tables_containing(site, text):
    with site.site.open_read_session() as session:
        rows = {t.name: session.execute(select(t)).all() for t in Base.metadata.sorted_tables}
    return {name for name in rows if any(text in str(tuple(row)) for row in rows[name])}


class Inbox:
    """An SMTP handler that stores mails. `reply` is its response to each RCPT command."""

    def __init__(self):
        self.mails, self.reply = [], "250 OK"

    async def handle_RCPT(self, _server, _session, envelope, address, _options):  # noqa: N802
        if self.reply.startswith("250"):
            envelope.rcpt_tos.append(address)
        return self.reply

    async def handle_DATA(self, _server, _session, envelope):  # noqa: N802
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.mails.append((envelope.rcpt_tos, mail))
        return "250 OK"

    def pop_mail(self, address):
        wait_until(lambda: self.mails)
        recipients, mail = self.mails.pop(0)
        assert recipients == [address]
        return mail

    def pop_link(self, address):
        return re.search(r"http\S+code=\S+", self.pop_mail(address).get_content())[0]


def build_mail_settings(site, port, url_prefix="smtp+plain://"):
    url = f"{url_prefix}127.0.0.1:{port}"
    return {"smtp_url": url, "mail_from": "Cup <cup@example.org>", "public_url": site.url}


@pytest.fixture
def inbox(site):
    server = Controller(Inbox(), "127.0.0.1", find_free_port(), ready_timeout=60)
    server.start()
    server.handler.settings = build_mail_settings(site, server.port)
    override_settings(site, **server.handler.settings)
    yield server.handler
    server.stop()


@pytest.fixture
def unresponsive_listener():
    """A socket that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0), backlog=100) as listener:
        yield listener


def create_account_with_address(site, inbox):
    account = site.create_account()
    account.address = f"{account.name}@example.org"
    account.http.post("/account/address", data={"email": account.address, "current": PASSWORD})
    assert site.visitor.http.post(inbox.pop_link(account.address)).status_code == 200
    return account

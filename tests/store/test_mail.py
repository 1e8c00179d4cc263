"""Address confirmation, password resets and result notifications, over real SMTP."""

import asyncio
import re
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from sqlalchemy import select, update

from benchmarks.stack import find_free_port
from motionboard.store import mail
from motionboard.store.accounts import email_addresses, oidc_identities, passwords, users
from motionboard.store.errors import InvalidInput, Unauthenticated
from motionboard.store.settings import load_settings
from motionboard.store.submissions import notifications
from motionboard.store.tables import PendingNotification, Token, get_utc_now
from motionboard.worker import runner
from tests.support.challenges import GOOD, POOR, build_entry
from tests.support.forked_commands import ForkingInstallation
from tests.support.in_process_site import (
    Inbox,
    build_mail_settings,
    create_account_with_address,
    create_logged_in_client,
    find_tables_containing,
    generate_user_name,
    get_account_user,
    get_user_name,
    log_in,
    on_postgres,
    on_sqlite,
    override_settings,
)
from tests.support.predictions import predict_damped, predict_each_scene
from tests.support.servers import PASSWORD, Account, create_empty_board, require_installed

NEW_PASSWORD_FORM = {"password": "a new password"}


def request_reset(site, name, **request):
    return site.visitor.http.post("/forgot", data={"who": name}, **request)


def create_subscriber(site, inbox):
    account = create_account_with_address(site, inbox)
    account.http.post("/account/mail", data={"results": "true"})
    return account


def count_pending_notifications(site):
    with site.site.open_read_session() as session:
        return len(session.scalars(select(PendingNotification)).all())


def test_address_is_stored_only_after_confirmation(site, inbox):
    browser, name = Account(site), generate_user_name()
    browser.name, address = name, f"{name}@Example.org"
    browser.http.post("/signup", data={"username": name, "password": PASSWORD, "email": address})
    link = inbox.pop_link(address)
    assert address in site.visitor.http.get(link).text
    passwords.send_reset_link(site.site, name)
    assert (get_account_user(site, browser).email, inbox.mails) == (None, [])
    assert [site.visitor.http.post(link).status_code for _ in range(2)] == [200, 404]
    assert get_account_user(site, browser).email == address

    other_user, form = site.create_account(), {"email": address.lower(), "current": PASSWORD}
    assert (
        other_user.http.post("/account/address", data=form | {"current": "no"}).status_code == 401
    )
    assert other_user.http.post("/account/address", data=form).status_code == 303
    assert site.visitor.http.post(inbox.pop_link(address.lower())).status_code == 409
    for invalid_address in "a@b.org\r\nBcc: c@d.org", "a@b.org, c@d.org", "ü@b.org", "":
        assert (
            other_user.http.post(
                "/account/address", data=form | {"email": invalid_address}
            ).status_code
            == 422
        )


def test_reset_link_works_once_and_revokes_other_logins(site, inbox):
    owner = create_account_with_address(site, inbox)
    other_browser, browser = create_logged_in_client(site, owner.name), Account(site)
    request_reset(site, owner.address.upper(), headers={"Host": "other.example"})
    link = inbox.pop_link(owner.address)
    assert link.startswith(f"{site.url}/reset?code=")
    assert find_tables_containing(site, link.partition("=")[2]) == set()
    request_reset(site, owner.name)
    second = inbox.pop_link(owner.address)
    assert browser.http.get(link).status_code == 200
    assert browser.http.post(link, data={"password": "short"}).status_code == 422
    with ThreadPoolExecutor(4) as pool:
        uses = pool.map(
            lambda _: Account(site).http.post(link, data=NEW_PASSWORD_FORM).status_code, range(4)
        )
    assert sorted(uses) == [303, 404, 404, 404]
    assert browser.http.post(second, data=NEW_PASSWORD_FORM).status_code == 404
    assert (get_user_name(other_browser), log_in(browser, owner.name).status_code) == (None, 401)
    assert (
        get_user_name(create_logged_in_client(site, owner.name, **NEW_PASSWORD_FORM)) == owner.name
    )


@on_sqlite
@pytest.mark.parametrize("method", ["admin link", "admin password", "mailed link", "own change"])
def test_a_reset_revokes_access_that_an_intruder_may_have_added(site, inbox, method):
    owner, store = create_account_with_address(site, inbox), site.site
    stale_user = users.get_user(store, owner.name)

    def link_identity():
        secret = oidc_identities.create_pending_identity(
            store, "https://issuer.example", owner.name, ""
        )
        oidc_identities.link_identity(
            store, oidc_identities.get_pending_identity(store, secret), stale_user, PASSWORD
        )

    link_identity()
    user = users.get_user(store, owner.name)
    if method == "admin password":
        passwords.set_password(store, user, NEW_PASSWORD_FORM["password"], actor=None)
    elif method == "own change":
        passwords.change_password(store, user, PASSWORD, NEW_PASSWORD_FORM["password"])
    elif method == "admin link":
        Account(site).http.post(
            passwords.create_reset_link(store, user, actor=None), data=NEW_PASSWORD_FORM
        )
    else:
        request_reset(site, owner.name)
        Account(site).http.post(inbox.pop_link(owner.address), data=NEW_PASSWORD_FORM)
    is_linked = (
        oidc_identities.find_identity_user(store, "https://issuer.example", owner.name) is not None
    )
    assert is_linked == (method == "own change")
    expected_address = None if method.startswith("admin") else owner.address
    assert users.get_user(store, owner.name).email == expected_address
    with pytest.raises(Unauthenticated, match="just been changed"):
        link_identity()
    with pytest.raises(Unauthenticated, match="just been changed"):
        email_addresses.send_confirmation_link(
            store, stale_user, f"other-{owner.address}", network=owner.name
        )


@on_sqlite
def test_reset_link_is_invalid_after_expiry_or_address_removal(site, inbox):
    owner = create_account_with_address(site, inbox)
    request_reset(site, owner.name)
    link = inbox.pop_link(owner.address)
    assert get_user_name(Account(site, token=link.partition("=")[2])) is None
    with site.site.begin_transaction() as session:
        session.execute(update(Token).filter_by(kind="reset").values(expires_at=get_utc_now()))
    assert site.visitor.http.post(link, data=NEW_PASSWORD_FORM).status_code == 404
    request_reset(site, owner.name)
    link = inbox.pop_link(owner.address)
    owner.http.post("/account/address", data={"remove": "true", "current": PASSWORD})
    assert site.visitor.http.post(link, data=NEW_PASSWORD_FORM).status_code == 404


@on_sqlite
def test_reset_request_does_not_reveal_whether_an_account_exists(site, inbox):
    owner = create_account_with_address(site, inbox)
    for name in "nobody@example.org", site.create_account().name, owner.address:
        responses = [request_reset(site, name) for _ in range(4)]
        seen = [(response.status_code, response.headers.get("location")) for response in responses]
        assert seen == [(303, "/forgot?sent=true")] * 3 + [(429, None)]
    # The requests that used up the limit have sent valid links to the owner.
    links = [inbox.pop_link(owner.address) for _ in range(3)]
    assert Account(site).http.post(links[0], data=NEW_PASSWORD_FORM).status_code == 303


@on_sqlite
def test_reset_page_shows_the_contact_if_mail_is_disabled(site):
    override_settings(site, contact="host@example.org")
    assert "mailto:host@example.org" in site.visitor.http.get("/forgot").text
    assert request_reset(site, "anyone").status_code == 404


def test_a_result_is_mailed_once_and_holds_no_private_score(site, inbox, challenge_benchmark):
    challenge, owner, unsubscribed = (
        create_empty_board(site, challenge_benchmark),
        create_subscriber(site, inbox),
        create_account_with_address(site, inbox),
    )
    submission_ids = [
        owner.enqueue_predictions(challenge, build_entry(challenge, GOOD, private_damping), "Größe")
        for private_damping in (GOOD, POOR)
    ]
    unsubscribed.enqueue_predictions(challenge, build_entry(challenge))
    notifications.send_due_notifications(site.site)
    assert inbox.mails == []
    runner.drain_queue(site.site, "score")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(notifications.send_due_notifications, [site.site] * 4))
    assert (len(inbox.mails), count_pending_notifications(site)) == (2, 0)
    texts = [inbox.pop_mail(owner.address).get_content() for _ in submission_ids]
    first, second = (re.sub(r"/submissions/\d+", "/submissions/N", text) for text in texts)
    assert first == second
    assert "Größe" in first
    assert f"{site.url}/submissions/N" in first
    scores = owner.get_report(submission_ids[0])["scores"]
    public = [s["value"] for s in scores if (s["scene"], s["metric"]) == ("all", "gjpe")]
    assert f"{sum(public) / len(public):.1f} mm" in first


@on_sqlite
def test_result_mail_is_retried_after_an_outage_but_not_a_rejection(site, inbox, tiny_benchmark):
    board, owner = create_empty_board(site, tiny_benchmark), create_subscriber(site, inbox)

    def send_after_retry_delay():
        with site.site.begin_transaction() as session:
            session.execute(
                update(PendingNotification).values(due_at=get_utc_now() - timedelta(seconds=1))
            )
        notifications.send_due_notifications(site.site)

    submission_id = owner.enqueue_predictions(
        board, predict_each_scene(board, lambda scene: predict_damped(scene) * float("nan"))
    )
    runner.drain_queue(site.site, "score")
    override_settings(site, **build_mail_settings(site, find_free_port()))
    send_after_retry_delay()
    override_settings(site, **inbox.settings)
    inbox.reply = "451 Later"
    send_after_retry_delay()
    inbox.reply = "250 OK"
    notifications.send_due_notifications(site.site)
    assert (inbox.mails, count_pending_notifications(site)) == ([], 1)
    send_after_retry_delay()
    failure = inbox.pop_mail(owner.address)
    assert failure["Subject"] == f"Submission {submission_id} to {board.name} has failed"
    assert owner.get_report(submission_id)["error"].splitlines()[0] in failure.get_content()

    owner.enqueue_predictions(board)
    runner.drain_queue(site.site, "score")
    inbox.reply = "550 No such mailbox"
    send_after_retry_delay()
    assert (inbox.mails, count_pending_notifications(site)) == ([], 0)


@on_sqlite
@pytest.mark.parametrize(
    ("reply", "expected_error"),
    [
        ("554 Relay access denied", mail.MailDelayed),
        ("554 5.7.1 <a@example.org>: Relay access denied", mail.MailDelayed),
        ("550 relay not permitted", mail.MailDelayed),
        ("550 5.1.0 <cup@example.org>: Sender address rejected: User unknown", mail.MailDelayed),
        ("530 5.7.0 Authentication required", mail.MailDelayed),
        ("450 4.1.1 User unknown", mail.MailDelayed),
        ("550 5.1.1 <a@example.org>: Recipient address rejected", mail.MailRefused),
        ("550 5.1.1 User unknown in relay recipient table", mail.MailRefused),
        ("550 No such user here", mail.MailRefused),
    ],
)
def test_only_a_recipient_error_is_permanent(site, inbox, reply, expected_error):
    inbox.reply = reply
    with pytest.raises(expected_error):
        mail.send_mail(site.site, "a@example.org", "Subject", "Text")


@on_sqlite
def test_a_slow_reply_to_data_causes_no_second_copy(site, inbox, tiny_benchmark, monkeypatch):
    board, owner, handle_data = (
        create_empty_board(site, tiny_benchmark),
        create_subscriber(site, inbox),
        Inbox.handle_DATA,
    )
    owner.enqueue_predictions(board)
    runner.drain_queue(site.site, "score")
    lease_ends = []

    async def handle_data_slowly(handler, server, session, envelope):
        with site.site.open_read_session() as database:
            lease_ends.append(database.scalar(select(PendingNotification.due_at)))
        await asyncio.sleep(1.1 * mail._TIMEOUT_S)
        return await handle_data(handler, server, session, envelope)

    monkeypatch.setattr(mail, "_TIMEOUT_S", 2)
    monkeypatch.setattr(Inbox, "handle_DATA", handle_data_slowly)
    notifications.send_due_notifications(site.site)
    assert (len(inbox.mails), count_pending_notifications(site)) == (1, 0)
    assert lease_ends[0] > get_utc_now() + timedelta(minutes=20)


@on_postgres
def test_a_worker_mails_results(site, inbox, tiny_benchmark):
    board, owner = create_empty_board(site, tiny_benchmark), create_subscriber(site, inbox)
    settings = {name: value for name, value in site.settings.items() if name != "home"}
    with ForkingInstallation(site.home, **settings, **inbox.settings) as worker_host:
        worker_host.start_worker("--queue", "score")
        submission_id = owner.submit_predictions(board)["id"]
        assert inbox.pop_mail(owner.address)["Subject"].startswith(f"Submission {submission_id} ")


@on_sqlite
def test_unresponsive_mail_server_blocks_no_request(site, unresponsive_listener, monkeypatch):
    monkeypatch.setattr(mail, "_TIMEOUT_S", 600)
    override_settings(site, **build_mail_settings(site, unresponsive_listener.getsockname()[1]))
    # Send more requests than the server has threads.
    for name in (generate_user_name() for _ in range(45)):
        form = {"username": name, "password": PASSWORD, "email": f"{name}@example.org"}
        assert Account(site).http.post("/signup", data=form).status_code == 303
    unresponsive_listener.close()
    form = {"email": "a@example.org", "current": PASSWORD}
    response = site.create_account().http.post("/account/address", data=form)
    assert (response.status_code, "cannot be sent just now" in response.text) == (503, True)


@on_sqlite
@pytest.mark.filterwarnings("ignore:Requiring AUTH", "ignore:Session.login_data")
@pytest.mark.parametrize("scheme", ["smtp", "smtps"])
def test_mail_requires_a_trusted_server_certificate(site, tmp_path, monkeypatch, scheme):
    openssl = require_installed(shutil.which("openssl"), "OpenSSL")
    arguments = (
        "req -x509 -newkey ed25519 -nodes -keyout key -out certificate -subj /CN=mail -addext"
    )
    command = [openssl, *arguments.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    logins = []
    server = Controller(
        Inbox(),
        "127.0.0.1",
        find_free_port(),
        ready_timeout=60,
        authenticator=lambda *callback_arguments: (
            logins.append(callback_arguments[-1]) or AuthResult(success=True)
        ),
        auth_require_tls=False,
        **{"tls_context" if scheme == "smtp" else "ssl_context": context},
    )
    server.start()
    try:
        override_settings(site, **build_mail_settings(site, server.port, f"{scheme}://cup:p%40ss@"))
        with pytest.raises(mail.MailDelayed):
            mail.send_mail(site.site, "a@example.org", "Subject", "Text")
        assert logins == []
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
        mail.send_mail(site.site, "a@example.org", "Subject", "Text")
    finally:
        server.stop()
    assert logins == [(b"cup", b"p@ss")]
    assert server.handler.pop_mail("a@example.org")["From"] == "Cup <cup@example.org>"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"SMTP_URL": "smtp://u:hidden@mail.example"}, "MAIL_FROM and MOTIONBOARD_PUBLIC_URL"),
        ({"SMTP_URL": "mail://u:hidden@mail.example"}, "SMTP_URL: must be smtp://"),
        ({"OIDC_ISSUER": "http://login.example"}, "OIDC_ISSUER: must be an https://"),
        ({"OIDC_CLIENT_SECRET": "hidden"}, "needs MOTIONBOARD_OIDC_ISSUER"),
        ({"SIGNUP": "invite"}, "'open', 'invited' or 'closed'"),
    ],
)
def test_a_wrong_setting_is_named_without_its_secret(monkeypatch, settings, cause):
    for name, value in settings.items():
        monkeypatch.setenv(f"MOTIONBOARD_{name}", value)
    with pytest.raises(InvalidInput, match=cause) as refusal:
        load_settings()
    assert "hidden" not in str(refusal.value)

"""Sign-up modes, invitations, login rate limits and account administration."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
from sqlalchemy import update
from typer.testing import CliRunner

from motionboard import cli
from motionboard.store.accounts import passwords, rate_limits, signup, users
from motionboard.store.tables import Invitation, RateLimitCounter, get_utc_now
from tests.support.forked_commands import ForkingInstallation
from tests.support.in_process_site import (
    create_logged_in_client,
    create_visitor,
    find_tables_containing,
    generate_user_name,
    get_user_name,
    list_audit_actions,
    log_in,
    on_postgres,
    on_sqlite,
    override_settings,
)
from tests.support.servers import PASSWORD, Account


def sign_up(site, link="/signup", name=None):
    form = {"username": name or generate_user_name(), "password": PASSWORD}
    return Account(site).http.post(link, data=form).status_code


def create_invitation(admin, **options):
    return admin.call_api("POST", "/invitations", json=options).json()


@on_sqlite
@pytest.mark.parametrize(
    ("mode", "status", "hint"),
    [("open", 303, "No account yet?"), ("invited", 403, "invitation"), ("closed", 403, "closed")],
)
def test_signup_mode_is_enforced_and_shown(site, tiny_benchmark, mode, status, hint):
    override_settings(site, signup=mode)
    board, admin = site.add_benchmark(tiny_benchmark), site.create_account(admin=True)
    assert sign_up(site) == status
    assert sign_up(site, create_invitation(admin)["link"]) == (403 if mode == "closed" else 303)
    assert hint in site.visitor.http.get("/login").text
    for path in "/", "/login", f"/benchmarks/{board.name}/data":
        assert ("sign up" in site.visitor.http.get(path).text.lower()) == (mode == "open"), path
    new = {"name": generate_user_name(), "password": PASSWORD}
    assert admin.call_api("POST", "/users", json=new).status_code == 201


def test_invitation_use_limit_holds_under_concurrency(site):
    override_settings(site, signup="invited")
    invitation = create_invitation(
        admin := site.create_account(admin=True), uses=3, note="Workshop"
    )
    assert sign_up(site, invitation["link"], admin.name) == 409
    with ThreadPoolExecutor(8) as pool:
        statuses = sorted(pool.map(lambda _: sign_up(site, invitation["link"]), range(8)))
    assert statuses == [303] * 3 + [403] * 5
    assert admin.call_api("GET", "/invitations").json()[0]["used"] == 3
    assert find_tables_containing(site, invitation["link"].partition("=")[2]) == set()


@on_sqlite
def test_an_invitation_expires_or_is_revoked(site):
    override_settings(site, signup="invited")
    admin = site.create_account(admin=True)
    old, revoked = create_invitation(admin), create_invitation(admin)
    with site.site.begin_transaction() as session:
        session.execute(update(Invitation).filter_by(id=old["id"]).values(expires_at=get_utc_now()))
    admin.http.post(f"/admin/invitations/{revoked['id']}/revoke")
    page = admin.http.post("/admin/invitations", data={"uses": 1, "days": 1, "note": "<b>Lab"}).text
    assert "&lt;b&gt;Lab" in page
    links = old["link"], revoked["link"], re.search(r"http\S+invitation=\w+", page)[0]
    assert [sign_up(site, link) for link in links] == [403, 403, 303]
    actions = [(admin.name, "make invitation"), (admin.name, "revoke invitation")]
    assert list_audit_actions(site, f"invitation {revoked['id']}") == actions
    for options in {"uses": 0}, {"days": 10**9}, {"note": "a\0"}:
        assert admin.call_api("POST", "/invitations", json=options).status_code == 422


@on_sqlite
def test_sign_ups_from_one_network_are_limited(site, monkeypatch):
    limit = replace(signup.SIGN_UPS_PER_NETWORK, max_count=2)
    monkeypatch.setattr(signup, "SIGN_UPS_PER_NETWORK", limit)
    assert [sign_up(site) for _ in range(3)] == [303, 303, 429]
    form = {"username": generate_user_name(), "password": PASSWORD}
    assert create_visitor(site, 2).http.post("/signup", data=form).status_code == 303


@on_postgres
def test_web_processes_share_the_failed_login_limit(site):
    owner = site.create_account()
    settings = {name: value for name, value in site.settings.items() if name != "home"}
    with ForkingInstallation(site.home, **settings) as other, ThreadPoolExecutor(8) as pool:
        other.start_server("--no-worker")
        responses = pool.map(lambda s: log_in(Account(s), owner.name, "wrong"), [site, other] * 8)
        assert sorted(response.status_code for response in responses) == [401] * 10 + [429] * 6
        refused = log_in(Account(other), owner.name.upper())
        # Forwarded headers are trusted only from 127.0.0.1.
        proxy, outsider = Account(other), create_visitor(other, 3)
        proxy.http.headers = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https"}
        outsider.http.headers = {"X-Forwarded-For": "127.0.0.1"}
        assert "; Secure" in log_in(proxy, owner.name).headers["set-cookie"]
        assert log_in(outsider, owner.name).status_code == 303
    assert (refused.status_code, "Try again in" in refused.text) == (429, True)
    assert 0 < int(refused.headers["retry-after"]) <= 15 * 60
    assert log_in(create_visitor(site, 2), owner.name).status_code == 303


def test_failed_logins_by_others_do_not_lock_out_a_known_browser(site):
    owner, admin = site.create_account(), site.create_account(admin=True)
    known_browser = create_logged_in_client(site, owner.name)
    known_browser.http.post("/logout")
    for host in 1, 2, 3:
        other_client = create_visitor(site, host)
        assert {log_in(other_client, owner.name, "wrong").status_code for _ in range(10)} == {401}
    new = create_visitor(site, 4)
    assert log_in(new, owner.name).status_code == 429
    assert log_in(create_logged_in_client(site, admin.name), owner.name).status_code == 429
    assert (log_in(known_browser, owner.name).status_code, get_user_name(owner)) == (
        303,
        owner.name,
    )
    link = admin.call_api("POST", f"/users/{owner.name}/reset-link").json()["link"]
    new.http.post(link, data={"password": PASSWORD})
    assert get_user_name(new) == owner.name
    with site.site.begin_transaction() as session:
        session.execute(
            update(RateLimitCounter).values(ends_at=get_utc_now() - timedelta(seconds=1))
        )
    assert log_in(create_visitor(site, 2), owner.name).status_code == 303


@on_sqlite
def test_login_limit_counts_only_failures_including_unknown_names(site, monkeypatch):
    limit = replace(passwords.FAILURES_PER_NETWORK, max_count=12)
    monkeypatch.setattr(passwords, "FAILURES_PER_NETWORK", limit)
    owner = site.create_account()
    assert {log_in(Account(site), owner.name).status_code for _ in range(13)} == {303}
    assert [log_in(site.visitor, "nobody").status_code for _ in range(11)] == [401] * 10 + [429]
    assert [log_in(site.visitor, generate_user_name()).status_code for _ in range(3)] == [
        401,
        401,
        429,
    ]


@on_sqlite
def test_password_checks_with_a_token_are_rate_limited(site):
    owner = site.create_account()
    attempts = [
        owner.call_api("POST", "/me/deletion", json={"confirmation": "no"}) for _ in range(11)
    ]
    assert [response.status_code for response in attempts] == [401] * 10 + [429]
    assert "retry-after" in attempts[-1].headers


@pytest.mark.parametrize(
    ("address", "network"),
    [("192.0.2.1",) * 2, ("::ffff:192.0.2.1", "192.0.2.1"), ("2001:db8::5:6", "2001:db8::/64")],
)
def test_client_network_is_an_ipv4_address_or_ipv6_prefix(address, network):
    assert rate_limits.get_client_network(address) == network


def test_the_admin_page_manages_an_account_and_each_action_is_logged(site, tiny_benchmark):
    board, admin, owner = (
        site.add_benchmark(tiny_benchmark),
        site.create_account(admin=True),
        site.create_account(),
    )
    browser, path = create_logged_in_client(site, owner.name), f"/admin/users/{owner.name}"
    on, off = {"on": "true"}, {"on": "false"}
    admin.http.post(f"/admin/benchmarks/{board.name}/users/{owner.name}", data=on)
    assert owner.call_api("GET", f"/benchmarks/{board.name}/inputs").status_code == 200
    admin.http.post(f"{path}/suspension", data=on)
    assert (
        get_user_name(owner),
        get_user_name(browser),
        log_in(browser, owner.name).status_code,
    ) == (None, None, 403)
    admin.http.post(f"{path}/suspension", data=off)
    assert (get_user_name(owner), get_user_name(browser)) == (owner.name, None)
    for http_method, part in ("POST", "suspension"), ("POST", "reset-link"), ("POST", "delete"):
        assert (
            owner.http.request(http_method, f"/admin/users/{admin.name}/{part}").status_code == 403
        )
    admin.http.post(path, data=on)
    assert owner.http.get("/admin/users").status_code == 200
    admin.http.post(path, data=off)
    link = re.search(r"http\S+code=\w+", admin.http.post(f"{path}/reset-link").text)[0]
    browser.http.post(link, data={"password": "a new password"})
    assert get_user_name(create_logged_in_client(site, owner.name, "a new password")) == owner.name
    admin.call_api("PUT", f"/users/{owner.name}/password", json={"password": PASSWORD})
    admin.http.post(f"{path}/delete")
    actions = "allow motion, suspend user, restore user, make admin, remove admin, "
    actions += "make reset link, set password, delete user"
    expected = [(None, "add user"), *((admin.name, action) for action in actions.split(", "))]
    assert list_audit_actions(site, owner.name) == expected


def test_account_list_is_filtered_and_paginated(site):
    admin = site.create_account(admin=True)
    with site.site.begin_transaction() as session:
        for index in range(55):
            users.insert_user(session, f"Lab_{index}", "")

    def list_names(**query):
        page = admin.http.get("/admin/users", params=query)
        assert page.status_code == 200
        return re.findall(r'scope="row">([\w.-]+)', page.text)

    assert list_names(find="lab_") + list_names(find="LAB_", page=2) == [
        f"Lab_{54 - n}" for n in range(55)
    ]
    first, second = (admin.http.get(f"/admin/users?find=lab_&page={n}").text for n in (1, 2))
    assert re.findall(r'href="([^"]*)">(Older|Newer)', first + second) == [
        ("/admin/users?find=lab_&amp;page=2", "Older"),
        ("/admin/users?find=lab_&amp;page=1", "Newer"),
    ]
    assert list_names(find="%") == list_names(find="\0l_b") == []
    assert [user["name"] for user in admin.call_api("GET", "/users?find=b_54").json()] == ["Lab_54"]


@on_sqlite
def test_user_commands_work_locally_and_remotely(site):
    override_settings(site, signup="invited")
    admin = site.create_account(admin=True)
    environment = {"MOTIONBOARD_HOME": str(site.home), "MOTIONBOARD_TOKEN": admin.token}
    for server_options, actor in ([], None), (["--server", site.url], admin.name):

        def run_user_command(*arguments, server_options=server_options):
            result = CliRunner().invoke(
                cli.app, ["user", *arguments, *server_options], env=environment
            )
            assert result.exit_code == 0, result.exception
            return result.stdout.splitlines()

        browser, name = Account(site), generate_user_name()
        link = run_user_command("invite", "--uses", "2", "--note", "A lab")[-1]
        browser.http.post(link, data={"username": name, "password": PASSWORD})
        invitation_id, *fields = run_user_command("invitations")[0].split("  ")
        assert (fields[0], fields[-1]) == ("1 of 2 used", "A lab")
        run_user_command("uninvite", invitation_id)
        assert browser.http.get(link).status_code == 403
        run_user_command("suspend", name)
        assert get_user_name(browser) is None
        run_user_command("suspend", name, "--restore")
        run_user_command("admin", name)
        browser.http.post(run_user_command("reset-link", name)[-1], data={"password": PASSWORD})
        assert browser.call_api("GET", "/me").json() == {"name": name, "is_admin": True}
        unconfirmed = CliRunner().invoke(
            cli.app, ["user", "delete", name, *server_options], env=environment
        )
        assert "Add --yes" in str(unconfirmed.exception)
        run_user_command("delete", name, "--yes")
        assert get_user_name(browser) is None
        assert [actor_name for actor_name, _ in list_audit_actions(site, name)] == [actor] * 5

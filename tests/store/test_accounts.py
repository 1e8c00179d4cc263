from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import select, update

from motionboard.store.accounts import tokens, users
from motionboard.store.errors import Conflict, Unauthenticated
from motionboard.store.tables import Base, Token, User, get_utc_now
from tests.support.in_process_site import create_logged_in_client, get_user_name
from tests.support.servers import PASSWORD, Account


def test_signup_sets_a_cookie_that_logout_revokes(server):
    browser = Account(server)
    response = browser.http.post("/signup", data={"username": "New.Lab", "password": PASSWORD})
    assert "httponly" in (cookie := response.headers["set-cookie"].lower())
    assert "samesite=lax" in cookie
    assert browser.call_api("GET", "/me").json() == {"name": "New.Lab", "is_admin": False}
    old_cookies = dict(browser.http.cookies)
    browser.http.post("/logout")
    browser.http.cookies.update(old_cookies)
    assert get_user_name(browser) is None
    assert get_user_name(create_logged_in_client(server, "new.lab")) == "New.Lab"


@pytest.mark.parametrize(
    ("path", "name", "password", "status", "cause"),
    [
        ("/signup", "{NAME}", PASSWORD, 409, "is taken"),
        ("/signup", "<b>", PASSWORD, 422, "A user name is"),
        ("/signup", "fresh", "short", 422, "8 to 256"),
        ("/login", "{NAME}", "not the password", 401, "is wrong"),
        ("/login", "no\0body", PASSWORD, 401, "is wrong"),
    ],
)
def test_rejected_form_shows_the_reason(server, owner, path, name, password, status, cause):
    form = {"username": name.format(NAME=owner.name.upper()), "password": password}
    response = Account(server).http.post(path, data=form)
    assert (response.status_code, cause in response.text) == (status, True)
    assert "set-cookie" not in response.headers


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("/account", "/account"),
        ("//example.org", "/"),
        ("/\\example.org", "/"),
        ("https://a.b", "/"),
    ],
)
def test_login_redirects_only_to_this_site(server, owner, target, expected):
    form = {"username": owner.name, "password": PASSWORD}
    response = Account(server).http.post("/login", params={"next": target}, data=form)
    assert response.headers["location"] == expected


def test_tokens_are_revocable_by_their_owner_alone(server, owner, admin):
    second = Account(
        server, token=owner.call_api("POST", "/tokens", json={"name": "b"}).json()["token"]
    )
    path = f"/tokens/{owner.call_api('GET', '/tokens').json()[-1]['id']}"
    assert admin.call_api("DELETE", path).status_code == 404
    assert get_user_name(second) == owner.name
    owner.call_api("DELETE", path)
    assert (get_user_name(second), get_user_name(owner)) == (None, owner.name)


def test_the_database_holds_no_secret(server, owner):
    cookie = create_logged_in_client(server, owner.name).http.cookies["motionboard_login"]
    with server.site.open_read_session() as session:
        database_dump = str([session.execute(select(t)).all() for t in Base.metadata.sorted_tables])
    assert owner.name in database_dump
    assert not any(secret in database_dump for secret in (owner.token, cookie, PASSWORD))
    assert get_user_name(Account(server, token=cookie)) is None


def test_login_token_expires(server, owner):
    browser = create_logged_in_client(server, owner.name)
    conditions = Token.user_id == users.get_user(server.site, owner.name).id, Token.kind == "login"
    with server.site.begin_transaction() as session:
        session.execute(
            update(Token).where(*conditions).values(expires_at=get_utc_now() - timedelta(seconds=1))
        )
    assert get_user_name(browser) is None


def test_password_change_revokes_other_logins(server, owner):
    current_browser, other_browser = (
        create_logged_in_client(server, owner.name),
        create_logged_in_client(server, owner.name),
    )
    form = {"current": "a wrong guess", "password": "another password"}
    assert current_browser.http.post("/account/password", data=form).status_code == 401
    current_browser.http.post("/account/password", data=form | {"current": PASSWORD})
    assert (get_user_name(current_browser), get_user_name(other_browser)) == (owner.name, None)
    assert (
        get_user_name(create_logged_in_client(server, owner.name, "another password")) == owner.name
    )


@pytest.mark.parametrize(
    ("headers", "is_accepted"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, False),
        ({"Sec-Fetch-Site": "same-site"}, False),
        ({"Origin": "http://example.org"}, False),
        ({"Origin": "null"}, False),
        ({"Sec-Fetch-Site": "same-origin"}, True),
        ({"Origin": "{URL}"}, True),
    ],
)
def test_requests_from_other_sites_change_nothing(server, owner, headers, is_accepted):
    browser = create_logged_in_client(server, owner.name)
    headers = {name: value.format(URL=server.url) for name, value in headers.items()}
    browser.http.post("/account/tokens", data={"name": "page"}, headers=headers)
    browser.call_api("POST", "/tokens", json={"name": "api"}, headers=headers)
    assert len(owner.call_api("GET", "/tokens").json()) == (3 if is_accepted else 1)


def test_admin_routes_require_an_admin(server, board, owner, admin):
    for http_method, path, body in [
        ("GET", "/admin", {}),
        ("POST", f"/admin/users/{owner.name}", {"data": {"on": "true"}}),
        ("POST", f"/admin/benchmarks/{board.name}", {"data": {"motion": "true"}}),
        ("POST", f"/admin/benchmarks/{board.name}/users/{owner.name}", {"data": {"on": "true"}}),
        ("POST", "/api/v1/users", {"json": {"name": "x", "password": PASSWORD, "admin": True}}),
        ("PUT", f"/api/v1/users/{admin.name}/password", {"json": {"password": PASSWORD}}),
    ]:
        assert owner.http.request(http_method, path, **body).status_code == 403
    assert admin.http.post(f"/admin/users/{admin.name}", data={"on": "false"}).status_code == 403
    admin.http.post(f"/admin/users/{owner.name}", data={"on": "true"})
    assert owner.http.get("/admin").status_code == 200


def create_token(account, name):
    """Return an `Account` that uses a new token, and that token's REST path."""
    secret = account.call_api("POST", "/tokens", json={"name": name}).json()["token"]
    token_id = account.call_api("GET", "/tokens").json()[-1]["id"]
    return Account(account.installation, account.name, secret), f"/tokens/{token_id}"


@pytest.mark.parametrize("route", ["reset link", "admin", "account page"])
def test_a_password_change_revokes_api_tokens(server, owner, admin, route):
    child, _ = create_token(owner, "child")
    authenticated_user = users.get_user(server.site, owner.name)
    form = {"current": PASSWORD, "password": "another password"}
    if route == "reset link":
        link = admin.call_api("POST", f"/users/{owner.name}/reset-link").json()["link"]
        Account(server).http.post(link, data=form)
    elif route == "admin":
        admin.call_api("PUT", f"/users/{owner.name}/password", json=form)
    else:
        create_logged_in_client(server, owner.name).http.post("/account/password", data=form)
    assert (get_user_name(owner), get_user_name(child), get_user_name(admin)) == (
        None,
        None,
        admin.name,
    )
    assert owner.call_api("POST", "/tokens", json={"name": "late"}).status_code == 401
    with pytest.raises(Unauthenticated, match="just been changed"):
        tokens.create_api_token(server.site, authenticated_user, "in flight")


def test_revoking_a_token_revokes_its_descendants(server, owner):
    leaked, leaked_path = create_token(owner, "leaked")
    child, _ = create_token(leaked, "child")
    grandchild, _ = create_token(child, "grandchild")
    sibling, _ = create_token(owner, "sibling")
    assert owner.call_api("DELETE", leaked_path).status_code == 204
    assert [get_user_name(account) for account in (leaked, child, grandchild)] == [None] * 3
    assert get_user_name(sibling) == owner.name
    user = users.get_user(server.site, owner.name)
    with pytest.raises(Unauthenticated, match="revoked"):
        tokens.create_api_token(server.site, user, "in flight", bearer=leaked.token)


def test_a_rotated_token_outlives_its_parent_but_not_its_grandparent(server, owner):
    first, first_path = create_token(owner, "first")
    second, second_path = create_token(first, "second")
    third, _ = create_token(second, "third")
    third.call_api("DELETE", second_path)
    assert (get_user_name(second), get_user_name(third)) == (None, owner.name)
    owner.call_api("DELETE", first_path)
    assert get_user_name(third) is None


def test_a_token_cannot_set_the_first_password(server, owner):
    with server.site.begin_transaction() as session:
        session.execute(update(User).where(User.name == owner.name).values(password_hash=""))
    form = {"password": PASSWORD, "email": "someone@example.org"}
    for path in "/account/password", "/account/address":
        assert owner.http.post(path, data=form).status_code == 403


def test_concurrent_requests_cannot_exceed_the_token_limit(server, owner, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_API_TOKENS", 3)
    user = users.get_user(server.site, owner.name)
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(tokens.create_api_token, server.site, user, "t") for _ in range(8)]
    assert sum(isinstance(future.exception(), Conflict) for future in futures) == 6
    assert len(tokens.list_api_tokens(server.site, user)) == 3


def test_authenticated_responses_are_not_cached(server, board, owner):
    browser = create_logged_in_client(server, owner.name)
    for path in "/account", f"/benchmarks/{board.name}", "/api/v1/submissions", "/submissions/0":
        assert browser.http.get(path).headers.get_list("cache-control") == ["no-store"], path
    assert browser.http.get("/static/site.css").headers["cache-control"] == "no-cache"

"""Logging in through an OpenID provider on loopback."""

import base64
import hashlib
import json
import threading
import time

import flask
import httpx2
import oidc_provider_mock
import pytest
from joserfc import jwt
from joserfc.jwk import OctKey, RSAKey
from werkzeug.serving import make_server

from benchmarks.stack import find_free_port
from tests.support.browsers import list_serious_violations
from tests.support.in_process_site import (
    create_logged_in_client,
    generate_user_name,
    get_user_name,
    log_in,
    on_sqlite,
    override_settings,
)
from tests.support.servers import PASSWORD, Account

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def encode_base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Provider:
    """A mock provider that requires PKCE. If set, `forge(claims, key)` replaces the ID token."""

    def __init__(self):
        self.forge, self.extra_keys, self._challenges = None, [], {}
        app = oidc_provider_mock.app(require_client_registration=True, require_nonce=True)
        app.after_request(self._patch_response)
        self.server = make_server("127.0.0.1", 0, app, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.http = httpx2.Client(base_url=self.url, verify=False)

    def _patch_response(self, response):
        request = flask.request
        if request.path == "/oauth2/authorize" and response.location:
            assert request.args["code_challenge_method"] == "S256"
            code = httpx2.URL(response.location).params.get("code")
            self._challenges[code] = request.args["code_challenge"]
        elif request.path == "/jwks":
            return flask.make_response({"keys": self.extra_keys + response.json["keys"]})
        elif request.path == "/oauth2/token" and response.status_code == 200:
            challenge = encode_base64url(
                hashlib.sha256(request.form["code_verifier"].encode()).digest()
            )
            if challenge != self._challenges[request.form["code"]]:
                return flask.make_response({"error": "invalid_grant"}, 400)
            if self.forge:
                key = RSAKey.import_key(flask.g.oidc_provider_mock_storage.jwk.as_dict(True))
                claims = jwt.decode(response.json["id_token"], key).claims
                return flask.make_response(response.json | {"id_token": self.forge(claims, key)})
        return response

    def get_callback_url(self, browser, subject, **query):
        authorization_url = browser.http.get("/login/oidc", params=query).headers["location"]
        return self.http.post(authorization_url, data={"sub": subject}).headers["location"]

    def authenticate(self, browser, subject, **query):
        callback = self.get_callback_url(browser, subject, **query)
        return browser.http.get(callback, follow_redirects=True)


@pytest.fixture(scope="module")
def running_provider():
    provider = Provider()
    threading.Thread(target=provider.server.serve_forever, args=[0.05], daemon=True).start()
    yield provider
    provider.server.shutdown()


@pytest.fixture
def provider(site, running_provider):
    registration = {"redirect_uris": [f"{site.url}/login/oidc/callback"]}
    client = running_provider.http.post("/oauth2/clients", json=registration).json()
    override_settings(
        site,
        public_url=site.url,
        oidc_issuer=running_provider.url,
        oidc_client_id=client["client_id"],
        oidc_client_secret=client["client_secret"],
        oidc_name="Campus",
    )
    running_provider.forge, running_provider.extra_keys = None, []
    return running_provider


def submit_user_name(browser, name):
    return browser.http.post("/login/oidc/signup", data={"username": name})


def sign_up_with_provider(site, provider):
    provider.authenticate(browser := Account(site), name := generate_user_name())
    submit_user_name(browser, name)
    assert get_user_name(browser) == name
    return browser, name


def sign_token(claims, key):
    return jwt.encode({"alg": "RS256", "kid": key.kid}, claims, key)


def forge_with_claims(**changes):
    return lambda claims, key: sign_token({k: v for k, v in (claims | changes).items() if v}, key)


@on_sqlite
def test_sign_up_with_provider_works_in_browser(site, provider, browser):
    name = generate_user_name()
    provider.http.put("/users/ada", json={"preferred_username": f"{name}@campus.example"})
    with browser.new_context(base_url=site.url) as context:
        # The mock's login page links to an external style sheet.
        context.route(lambda url: "//127.0.0.1:" not in url, lambda route: route.abort())
        page = context.new_page()
        page.goto("/account")
        page.get_by_role("link", name="Log in with Campus").click()
        page.locator("input[name=sub]").fill("ada")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Create my account").click()
        page.wait_for_url("**/account")
        assert page.locator("h1").inner_text() == name
        assert list_serious_violations(page) == []


@on_sqlite
def test_unusable_keys_are_skipped_and_a_certificate_chain_is_accepted(site, provider):
    provider.extra_keys = [
        {"kty": "EC", "crv": "brainpoolP256r1", "x": "AA", "y": "AA"},
        {"kty": "OKP", "crv": "Unknown", "x": "AA"},
        {"kty": "RSA"},
    ]
    header = {"alg": "RS256", "x5c": [base64.b64encode(bytes(1500)).decode()] * 3}
    provider.forge = lambda claims, key: jwt.encode(header | {"kid": key.kid}, claims, key)
    provider.authenticate(browser := Account(site), name := generate_user_name())
    submit_user_name(browser, name)
    assert get_user_name(browser) == name


def test_account_is_identified_by_subject_only(site, provider):
    _, name = sign_up_with_provider(site, provider)
    provider.http.put(f"/users/{name}", json={"preferred_username": "renamed"})
    assert (
        provider.authenticate(new_browser := Account(site), name, next="/account").url.path
        == "/account"
    )
    assert get_user_name(new_browser) == name
    assert log_in(Account(site), name, "").status_code == 401

    owner, same_name_user = site.create_account(), Account(site)
    provider.http.put("/users/namesake", json={"preferred_username": owner.name})
    provider.authenticate(same_name_user, "namesake")
    assert submit_user_name(same_name_user, owner.name).status_code == 409
    same_name_user.http.post("/login/oidc/link", data={"current": PASSWORD})
    assert get_user_name(same_name_user) is None

    site.create_account(admin=True).call_api("PUT", f"/users/{name}/suspended", json={"on": True})
    assert provider.authenticate(Account(site), name).status_code == 403


@on_sqlite
def test_linking_and_unlinking_require_password(site, provider):
    owner, subject = site.create_account(), generate_user_name()
    browser = create_logged_in_client(site, owner.name)
    provider.authenticate(browser, subject)
    assert browser.http.post("/login/oidc/link", data={"current": "no"}).status_code == 401
    browser.http.post("/login/oidc/link", data={"current": PASSWORD})
    provider.authenticate(other := Account(site), subject)
    assert get_user_name(other) == owner.name
    other_browser = create_logged_in_client(site, site.create_account().name)
    assert provider.authenticate(other_browser, subject).status_code == 409
    assert browser.http.post("/account/unlink", data={"current": "no"}).status_code == 401
    browser.http.post("/account/unlink", data={"current": PASSWORD})
    assert provider.authenticate(Account(site), subject).url.path == "/login/oidc/welcome"


@on_sqlite
def test_passwordless_account_cannot_unlink_and_deletes_by_name(site, provider):
    browser, name = sign_up_with_provider(site, provider)
    assert browser.http.post("/account/unlink").status_code == 409
    assert browser.http.post("/account/delete").status_code == 422
    browser.http.post("/account/delete", data={"confirmation": name})
    assert provider.authenticate(browser, name).url.path == "/login/oidc/welcome"


@on_sqlite
@pytest.mark.parametrize("mode", ["invited", "closed"])
def test_signup_mode_applies_to_single_sign_on(site, provider, mode):
    _, member = sign_up_with_provider(site, provider)
    override_settings(site, signup=mode)
    link = site.create_account(admin=True).call_api("POST", "/invitations", json={}).json()["link"]
    code, outcomes = link.partition("=")[2], []
    for invitation in "", code, code:
        provider.authenticate(
            browser := Account(site), name := generate_user_name(), invitation=invitation
        )
        outcomes.append(submit_user_name(browser, name).status_code)
    assert outcomes == [403, 303 if mode == "invited" else 403, 403]
    provider.authenticate(browser, member)
    assert get_user_name(browser) == member


@on_sqlite
def test_callback_is_accepted_only_in_originating_browser(site, provider):
    _, name = sign_up_with_provider(site, provider)
    first, second = Account(site), Account(site)
    callback = httpx2.URL(provider.get_callback_url(first, name))
    assert second.http.get(callback).status_code == 422
    own_callback = httpx2.URL(provider.get_callback_url(second, "someone else"))
    assert second.http.get(callback).status_code == 422
    assert (
        second.http.get(own_callback.copy_set_param("code", callback.params["code"])).status_code
        == 502
    )
    assert get_user_name(second) is None
    assert submit_user_name(second, generate_user_name()).status_code == 404


FORGERIES = {
    "issuer": forge_with_claims(iss="https://other.example"),
    "audience": forge_with_claims(aud="another site"),
    "authorised party": forge_with_claims(azp="another site"),
    "nonce": forge_with_claims(nonce="another"),
    "no nonce": forge_with_claims(nonce=None),
    "expired": forge_with_claims(exp=int(time.time()) - 600),
    "no expiry": forge_with_claims(exp=None),
    "no subject": forge_with_claims(sub=None),
    "numeric subject": forge_with_claims(sub=7),
    "signature": lambda claims, key: sign_token(
        claims, RSAKey.generate_key(2048, {"kid": key.kid})
    ),
    "public key as a secret": lambda claims, key: jwt.encode(
        {"alg": "HS256", "kid": key.kid}, claims, OctKey.import_key(key.as_dict()["n"])
    ),
    "unsigned": lambda claims, _: (
        ".".join(encode_base64url(json.dumps(part).encode()) for part in ({"alg": "none"}, claims))
        + "."
    ),
    "absent": lambda *_: None,
}


@on_sqlite
def test_invalid_id_tokens_are_rejected(site, provider):
    provider.forge = forge_with_claims()
    _, name = sign_up_with_provider(site, provider)
    for case_name, provider.forge in FORGERIES.items():
        response = provider.authenticate(browser := Account(site), name)
        assert (response.status_code, "its ID token" in response.text) == (502, True), case_name
        assert get_user_name(browser) is None


@on_sqlite
def test_provider_errors_are_explained(site, provider):
    browser = Account(site)
    authorization_url = browser.http.get("/login/oidc").headers["location"]
    denial = provider.http.post(authorization_url, data={"action": "deny"}).headers["location"]
    assert "access_denied" in browser.http.get(denial).text
    override_settings(site, oidc_client_secret="wrong")
    assert "client id and secret" in provider.authenticate(browser, "anyone").text
    override_settings(site, oidc_issuer=f"http://127.0.0.1:{find_free_port()}")
    assert "cannot be reached" in browser.http.get("/login/oidc").text

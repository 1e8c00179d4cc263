"""Pages for OpenID Connect login, and for creating or linking an account on first use."""

import re
from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from motionboard.app import oidc
from motionboard.app.dependencies import ClientNetwork, CurrentSite, CurrentUser, FormText, Viewer
from motionboard.app.pages.cookies import create_login_response, set_cookie
from motionboard.app.pages.forms import render_form_page, sanitize_redirect_path
from motionboard.app.templating import render_page
from motionboard.evaluator.errors import MotionboardError, NotFound
from motionboard.store.accounts import oidc_identities, signup, tokens
from motionboard.store.errors import Conflict, Forbidden, InvalidInput
from motionboard.store.site import Site
from motionboard.store.tables import PendingIdentity, User

_COOKIE = "motionboard_oidc"


async def _require_oidc(site: CurrentSite) -> None:
    if not site.settings.oidc_issuer:
        raise NotFound("This site has no single sign-on.")


router = APIRouter(prefix="/login/oidc", dependencies=[Depends(_require_oidc)])


@dataclass(frozen=True)
class _OidcLoginState:
    """Login state stored in a cookie. It is not signed, so each field is validated on use."""

    secret: str
    invitation: str
    destination: str

    def redirect_to(self, request: Request, url: str) -> Response:
        response = RedirectResponse(url, 303, {"Cache-Control": "no-store"})
        value = f"{self.secret}|{self.invitation}|{self.destination}"
        set_cookie(request, response, _COOKIE, value, oidc_identities.PENDING_IDENTITY_LIFETIME)
        return response


async def _read_login_state(request: Request) -> _OidcLoginState:
    secret, invitation, destination, *_ = f"{request.cookies.get(_COOKIE, '')}||".split("|")
    return _OidcLoginState(secret, invitation, sanitize_redirect_path(destination))


OidcLoginState = Annotated[_OidcLoginState, Depends(_read_login_state)]


@router.get("")
async def start_login(
    request: Request, site: CurrentSite, _: Viewer, next: str = "", invitation: str = ""
) -> Response:
    invitation_code = re.sub("[^0-9a-f]", "", invitation)[:100]
    next_path = sanitize_redirect_path(next)
    login_state = _OidcLoginState(tokens.generate_secret(), invitation_code, next_path)
    try:
        url = await oidc.build_authorization_url(site.settings, login_state.secret)
        return login_state.redirect_to(request, url)
    except oidc.ProviderError as provider_error:
        return _render_provider_error(request, provider_error)


@router.get("/callback")
async def handle_callback(
    request: Request,
    site: CurrentSite,
    viewer: Viewer,
    login_state: OidcLoginState,
    state: str = "",
    code: str = "",
    error: str = "",
) -> Response:
    if error:
        # Anyone can craft this URL, so echo `error` only if it looks like an error code.
        reason = f" ({error})" if re.fullmatch("[a-z_]{1,40}", error) else ""
        raise Forbidden(f"You were not logged in with {site.settings.oidc_name}{reason}.")
    if not (code and oidc.is_valid_state(login_state.secret, state)):
        raise InvalidInput(
            "This login has expired, or was started in another browser or tab. Start again from "
            "the login page, with cookies enabled."
        )
    try:
        identity = await oidc.fetch_identity(site.settings, login_state.secret, code)
    except oidc.ProviderError as provider_error:
        return _render_provider_error(request, provider_error)
    return await run_in_threadpool(_complete_login, request, site, viewer, login_state, identity)


@router.get("/welcome")
def show_welcome(
    request: Request, site: CurrentSite, viewer: Viewer, login_state: OidcLoginState
) -> Response:
    identity = oidc_identities.get_pending_identity(site, login_state.secret)
    try:
        if viewer is None:
            signup.require_signup_allowed(site, login_state.invitation)
    except Forbidden as error:
        return _render_welcome(request, identity, error)
    return _render_welcome(request, identity)


@router.post("/signup")
def sign_up(
    request: Request,
    site: CurrentSite,
    network: ClientNetwork,
    login_state: OidcLoginState,
    username: FormText = "",
) -> Response:
    identity = oidc_identities.get_pending_identity(site, login_state.secret)
    name = username.strip()
    try:
        user = oidc_identities.sign_up_with_identity(
            site, identity, name, invitation=login_state.invitation, network=network
        )
    except MotionboardError as error:
        return _render_welcome(request, identity, error, name)
    return _clear_state_cookie(create_login_response(request, site, user, login_state.destination))


@router.post("/link")
def link_identity(
    request: Request,
    site: CurrentSite,
    user: CurrentUser,
    login_state: OidcLoginState,
    current: FormText = "",
) -> Response:
    identity = oidc_identities.get_pending_identity(site, login_state.secret)
    try:
        oidc_identities.link_identity(site, identity, user, current)
    except MotionboardError as error:
        return _render_welcome(request, identity, error)
    return _clear_state_cookie(RedirectResponse("/account?done=linked", 303))


def _complete_login(
    request: Request,
    site: Site,
    viewer: User | None,
    login_state: _OidcLoginState,
    identity: oidc.OidcIdentity,
) -> Response:
    owner = oidc_identities.find_identity_user(site, identity.issuer, identity.subject)
    if owner is None:
        secret = oidc_identities.create_pending_identity(
            site, identity.issuer, identity.subject, identity.name
        )
        return replace(login_state, secret=secret).redirect_to(request, "/login/oidc/welcome")
    if viewer and viewer.id != owner.id:
        raise Conflict(f"That identity is linked to the account {owner.name}. Log out to use it.")
    return _clear_state_cookie(create_login_response(request, site, owner, login_state.destination))


def _render_welcome(
    request: Request,
    identity: PendingIdentity,
    error: MotionboardError | None = None,
    name: str = "",
) -> Response:
    # Some providers use an e-mail address as the name, which must not appear on a leaderboard.
    suggested = re.sub("[^A-Za-z0-9_.-]+", "-", identity.name.partition("@")[0]).strip("_.-")[:40]
    return render_form_page(
        request,
        "account/oidc_welcome.html",
        error,
        identity=identity,
        username=name or suggested,
        is_signup_denied=isinstance(error, Forbidden),
    )


def _render_provider_error(request: Request, error: oidc.ProviderError) -> Response:
    return render_page(request, "error.html", 502, title="Login failed", message=str(error))


def _clear_state_cookie(response: Response) -> Response:
    response.delete_cookie(_COOKIE)
    return response

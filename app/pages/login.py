"""Signing up, logging in and logging out."""

import logging
from functools import partial

from fastapi import APIRouter, BackgroundTasks, Request, Response

from motionboard.app.dependencies import LOGIN_COOKIE, ClientNetwork, CurrentSite, FormText, Viewer
from motionboard.app.pages import cookies
from motionboard.app.pages.email_links import run_in_mail_thread
from motionboard.app.pages.forms import render_form_page, sanitize_redirect_path
from motionboard.evaluator.errors import MotionboardError
from motionboard.store.accounts import email_addresses, passwords, signup, tokens
from motionboard.store.errors import Forbidden
from motionboard.store.site import Site
from motionboard.store.tables import User

router = APIRouter()

_log = logging.getLogger(__name__)


@router.get("/login")
def show_login_form(request: Request, _: Viewer) -> Response:
    return _render_form(request)


@router.get("/signup")
def show_signup_form(
    request: Request, site: CurrentSite, _: Viewer, invitation: str = ""
) -> Response:
    try:
        signup.require_signup_allowed(site, invitation)
    except Forbidden as error:
        return _render_form(request, error)
    return _render_form(request)


@router.post("/login")
def log_in(
    request: Request,
    site: CurrentSite,
    network: ClientNetwork,
    username: FormText = "",
    password: FormText = "",
) -> Response:
    name, browser = username.strip(), request.cookies.get(cookies.BROWSER_COOKIE, "")
    try:
        user = passwords.authenticate_user(site, name, password, network=network, browser=browser)
        return cookies.create_login_response(request, site, user, _get_destination(request))
    except MotionboardError as error:
        return _render_form(request, error, name)


@router.post("/signup")
def sign_up(
    request: Request,
    site: CurrentSite,
    network: ClientNetwork,
    background: BackgroundTasks,
    username: FormText = "",
    password: FormText = "",
    email: FormText = "",
    invitation: str = "",
) -> Response:
    name, email = username.strip(), email.strip()
    try:
        if email:
            email_addresses.validate_address(site, email)
        user = signup.sign_up(site, name, password, invitation=invitation, network=network)
    except MotionboardError as error:
        return _render_form(request, error, name, email)
    if email:
        background.add_task(
            run_in_mail_thread, partial(_send_confirmation_link, site, user, email, network)
        )
    return cookies.create_login_response(request, site, user, _get_destination(request))


@router.post("/logout")
def log_out(request: Request, site: CurrentSite) -> Response:
    tokens.revoke_login_token(site, request.cookies.get(LOGIN_COOKIE, ""))
    return cookies.create_logout_response()


def _send_confirmation_link(site: Site, user: User, address: str, network: str) -> None:
    """Send the link, only logging a failure, because the account has already been created."""
    try:
        email_addresses.send_confirmation_link(site, user, address, network=network)
    except MotionboardError as error:
        _log.warning("A new account's confirmation mail was not sent: %s", error)


def _render_form(
    request: Request, error: MotionboardError | None = None, username: str = "", email: str = ""
) -> Response:
    signing_up = request.url.path == "/signup"
    return render_form_page(
        request,
        "account/login.html",
        error,
        signing_up=signing_up,
        is_signup_denied=signing_up and isinstance(error, Forbidden),
        destination=_get_destination(request),
        invitation=request.query_params.get("invitation", ""),
        username=username,
        email=email,
    )


def _get_destination(request: Request) -> str:
    return sanitize_redirect_path(request.query_params.get("next", ""))

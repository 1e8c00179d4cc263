"""Pages for the one-time links that set a password and confirm an address.

A GET request changes nothing, because mail filters also open links. Only the form's POST does.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import APIRouter, BackgroundTasks, Request, Response
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import ClientNetwork, CurrentSite, FormText, Viewer
from motionboard.app.pages.cookies import create_login_response
from motionboard.app.pages.forms import render_form_page
from motionboard.evaluator.errors import MotionboardError
from motionboard.store.accounts import email_addresses, oidc_identities, passwords
from motionboard.store.errors import InvalidInput
from motionboard.store.site import Site
from motionboard.store.tables import User

router = APIRouter()

_mail_executor = ThreadPoolExecutor(4, "Mailing")


async def run_in_mail_thread(send: Callable[[], None]) -> None:
    """Call `send` in a dedicated pool, so that a slow SMTP server blocks no request thread."""
    await asyncio.wrap_future(_mail_executor.submit(send))


@router.get("/forgot")
def show_forgot_form(
    request: Request, site: CurrentSite, _: Viewer, sent: bool = False
) -> Response:
    return render_form_page(
        request, "account/forgot_password.html", sent=sent, contact=site.settings.contact_text
    )


@router.post("/forgot")
def request_reset_link(
    request: Request,
    site: CurrentSite,
    network: ClientNetwork,
    background: BackgroundTasks,
    who: FormText = "",
) -> Response:
    try:
        passwords.record_reset_request(site, who.strip(), network=network)
    except MotionboardError as error:
        return render_form_page(
            request,
            "account/forgot_password.html",
            error,
            sent=False,
            contact=site.settings.contact_text,
        )
    background.add_task(run_in_mail_thread, partial(passwords.send_reset_link, site, who.strip()))
    return RedirectResponse("/forgot?sent=true", 303)


@router.get("/reset")
def show_reset_form(request: Request, site: CurrentSite, _: Viewer, code: str = "") -> Response:
    return _render_password_form(request, site, passwords.get_reset_user(site, code))


@router.post("/reset")
def reset_password(
    request: Request, site: CurrentSite, code: str = "", password: FormText = ""
) -> Response:
    user = passwords.get_reset_user(site, code)
    notice = "welcome" if _is_new_account(site, user) else "password"
    try:
        user = passwords.reset_password(site, code, password)
    except InvalidInput as error:
        return _render_password_form(request, site, user, error)
    return create_login_response(request, site, user, f"/account?done={notice}")


@router.get("/confirm")
def show_confirm_form(request: Request, site: CurrentSite, _: Viewer, code: str = "") -> Response:
    user = email_addresses.get_confirmation_user(site, code)
    address = email_addresses.find_unconfirmed_address(site, user)
    return render_form_page(request, "account/confirm_email.html", user=user, address=address)


@router.post("/confirm")
def confirm_address(request: Request, site: CurrentSite, _: Viewer, code: str = "") -> Response:
    email_addresses.confirm_address(site, code)
    return render_form_page(request, "account/confirm_email.html", user=None)


def _is_new_account(site: Site, user: User) -> bool:
    """Return whether an admin added `user`, who has had no way to log in yet."""
    return not (user.password_hash or oidc_identities.is_linked(site, user))


def _render_password_form(
    request: Request, site: Site, user: User, error: InvalidInput | None = None
) -> Response:
    is_new = _is_new_account(site, user)
    return render_form_page(
        request, "account/reset_password.html", error, user=user, is_new_account=is_new
    )

"""The account page: submissions, API tokens, login methods, e-mail and deletion."""

from functools import partial

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import (
    BearerSecret,
    ClientNetwork,
    CurrentSite,
    CurrentUser,
    FormCheckbox,
    FormText,
    PageNumber,
    TokenId,
)
from motionboard.app.pages.cookies import create_login_response, create_logout_response
from motionboard.app.pages.email_links import run_in_mail_thread
from motionboard.app.pages.forms import render_form_page, require_confirmation
from motionboard.app.pagination import fetch_page
from motionboard.evaluator.errors import MotionboardError
from motionboard.store.accounts import email_addresses, oidc_identities, passwords, tokens
from motionboard.store.errors import Forbidden
from motionboard.store.maintenance import account_deletion
from motionboard.store.site import Site
from motionboard.store.submissions.queries import list_user_submissions
from motionboard.store.tables import User

router = APIRouter(prefix="/account")

_NOTICES = {
    "password": "Your password is changed. Your other sessions and your API tokens are revoked.",
    "welcome": "Your password is set, and your account is ready.",
    "sent": "A link has been sent. Open it to confirm the address.",
    "removed": "Your address is removed.",
    "mail": "Your notification setting is saved.",
    "linked": "Your account is linked.",
    "unlinked": "Your account is no longer linked.",
}


async def _require_session_or_password(user: CurrentUser, bearer: BearerSecret) -> None:
    """Refuse to add a login method when an API token is the only proof of ownership."""
    if bearer and not user.password_hash:
        raise Forbidden("This account has no password, so an API token cannot do this. Log in.")


@router.get("")
def show_account(
    request: Request, site: CurrentSite, user: CurrentUser, page: PageNumber = 1, done: str = ""
) -> Response:
    return _render_page(request, site, user, page=page, notice=_NOTICES.get(done, ""))


@router.post("/tokens")
def create_token(
    request: Request,
    site: CurrentSite,
    user: CurrentUser,
    bearer: BearerSecret,
    name: FormText = "",
) -> Response:
    new_token = tokens.create_api_token(site, user, name, bearer=bearer)
    return _render_page(request, site, user, new_token=new_token)


@router.post("/tokens/{id}/revoke")
def revoke_token(
    request: Request, site: CurrentSite, user: CurrentUser, bearer: BearerSecret, id: TokenId
) -> Response:
    for token in tokens.list_api_tokens(site, user):
        if token.id == id:
            consequence = "Programs that use it, or a token that it created, will lose access."
            require_confirmation(
                request, f"Revoke “{token.name}”?", consequence, button="Revoke the token"
            )
    tokens.revoke_api_token(site, user, id, bearer=bearer)
    return RedirectResponse("/account#tokens", 303)


@router.post("/password", dependencies=[Depends(_require_session_or_password)])
def change_password(
    request: Request,
    site: CurrentSite,
    user: CurrentUser,
    current: FormText = "",
    password: FormText = "",
) -> Response:
    try:
        passwords.change_password(site, user, current, password)
    except MotionboardError as error:
        return _render_page(request, site, user, error)
    return create_login_response(request, site, user, "/account?done=password")


@router.post("/address", dependencies=[Depends(_require_session_or_password)])
async def change_address(
    request: Request,
    site: CurrentSite,
    user: CurrentUser,
    network: ClientNetwork,
    email: FormText = "",
    current: FormText = "",
    remove: FormCheckbox = False,
) -> Response:
    try:
        await run_in_threadpool(passwords.verify_current_password, site, user, current)
        if remove:
            await run_in_threadpool(email_addresses.remove_address, site, user)
        else:
            send_link = partial(email_addresses.send_confirmation_link, network=network)
            await run_in_mail_thread(partial(send_link, site, user, email.strip()))
    except MotionboardError as error:
        return await run_in_threadpool(_render_page, request, site, user, error)
    return _redirect_with_notice("removed" if remove else "sent")


@router.post("/mail")
def set_mail_preference(
    site: CurrentSite, user: CurrentUser, results: FormCheckbox = False
) -> Response:
    email_addresses.set_wants_mail(site, user, results)
    return _redirect_with_notice("mail")


@router.post("/unlink")
def unlink_identity(
    request: Request, site: CurrentSite, user: CurrentUser, current: FormText = ""
) -> Response:
    try:
        oidc_identities.unlink_identity(site, user, current)
    except MotionboardError as error:
        return _render_page(request, site, user, error)
    return _redirect_with_notice("unlinked")


@router.get("/delete")
def show_deletion_form(request: Request, user: CurrentUser) -> Response:
    return render_form_page(request, "account/delete.html", user=user)


@router.post("/delete")
def delete_account(
    request: Request, site: CurrentSite, user: CurrentUser, confirmation: FormText = ""
) -> Response:
    try:
        account_deletion.delete_own_account(site, user, confirmation)
    except MotionboardError as error:
        return render_form_page(request, "account/delete.html", error, user=user)
    return create_logout_response()


def _redirect_with_notice(notice: str) -> Response:
    return RedirectResponse(f"/account?done={notice}", 303)


def _render_page(
    request: Request,
    site: Site,
    user: User,
    error: MotionboardError | None = None,
    *,
    page: int = 1,
    **messages: str,
) -> Response:
    return render_form_page(
        request,
        "account/settings.html",
        error,
        page=fetch_page(partial(list_user_submissions, site, user), page, size=25),
        tokens=tokens.list_api_tokens(site, user),
        unconfirmed_address=site.settings.smtp_url
        and email_addresses.find_unconfirmed_address(site, user),
        linked=site.settings.oidc_issuer and oidc_identities.is_linked(site, user),
        messages=messages,
    )

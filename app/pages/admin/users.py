"""The admin page for accounts: roles, data access, suspension, deletion and invitations."""

from functools import partial
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import (
    Admin,
    CurrentSite,
    FormCheckbox,
    FormText,
    NamedBenchmark,
    PageNumber,
    build_absolute_url,
)
from motionboard.app.pages.forms import attach_errors_to, render_form_page, require_confirmation
from motionboard.app.pagination import fetch_page
from motionboard.app.templating import render_page
from motionboard.store.accounts import invitations, passwords, signup, users
from motionboard.store.boards.service import list_benchmarks
from motionboard.store.challenges import data_access
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.maintenance import account_deletion
from motionboard.store.settings import SignupMode
from motionboard.store.site import Site

router = APIRouter(prefix="/admin")


async def _get_list_position(find: str = "", page: PageNumber = 1) -> tuple[str, int]:
    return find, page


ListPosition = Annotated[tuple[str, int], Depends(_get_list_position)]
"""The search text and page number, to which each action redirects."""


@router.get("/users")
def show_users(request: Request, site: CurrentSite, _: Admin, position: ListPosition) -> Response:
    return _render_page(request, site, position)


@router.post("/users")
def add_user(request: Request, site: CurrentSite, admin: Admin, name: FormText = "") -> Response:
    with attach_errors_to("name"):
        user = users.add_user(site, name.strip(), None, actor=admin)
    path = passwords.create_reset_link(site, user, actor=admin)
    purpose = f"The account {user.name} was added. With the link, its owner chooses a password"
    return _render_page(request, site, ("", 1), f"{purpose} within one day.", path)


@router.post("/signup-mode")
def set_signup_mode(
    site: CurrentSite, admin: Admin, mode: Annotated[SignupMode, Form()]
) -> Response:
    signup.set_signup_mode(site, mode, actor=admin)
    return RedirectResponse("/admin/users#signup", 303)


@router.post("/benchmarks/{name}/users/{user}")
def set_motion_grant(
    site: CurrentSite,
    admin: Admin,
    benchmark: NamedBenchmark,
    user: str,
    on: FormCheckbox,
    position: ListPosition,
) -> Response:
    data_access.set_motion_grant(site, users.get_user(site, user), benchmark, on, actor=admin)
    return _redirect_to_list(position)


@router.post("/users/{user}")
def set_admin(
    request: Request,
    site: CurrentSite,
    admin: Admin,
    user: str,
    on: FormCheckbox,
    position: ListPosition,
) -> Response:
    if on:
        consequence = (
            "An admin can download every test future and see the private scores, which cannot be "
            "taken back, and can change or delete every benchmark and account."
        )
        require_confirmation(request, f"Make {user} an admin?", consequence, button="Make admin")
    users.set_admin(site, users.get_user(site, user), on, actor=admin)
    return _redirect_to_list(position)


@router.post("/users/{user}/code")
def set_code_permission(
    request: Request,
    site: CurrentSite,
    admin: Admin,
    user: str,
    on: FormCheckbox,
    position: ListPosition,
) -> Response:
    if not on:
        consequence = "Its queued and running code submissions are cancelled. Scored entries stay."
        question = f"Revoke the permission of {user} to submit code?"
        require_confirmation(request, question, consequence, button="Revoke code")
    users.set_code_permission(site, users.get_user(site, user), on, actor=admin)
    return _redirect_to_list(position)


@router.post("/users/{user}/suspension")
def set_suspended(
    request: Request,
    site: CurrentSite,
    admin: Admin,
    user: str,
    on: FormCheckbox,
    position: ListPosition,
) -> Response:
    if on:
        consequence = "The account is logged out, and its tokens stop working. Its entries stay."
        require_confirmation(request, f"Suspend {user}?", consequence, button="Suspend")
    users.set_suspended(site, users.get_user(site, user), on, actor=admin)
    return _redirect_to_list(position)


@router.post("/users/{user}/reset-link")
def create_reset_link(
    request: Request, site: CurrentSite, admin: Admin, user: str, position: ListPosition
) -> Response:
    path = passwords.create_reset_link(site, users.get_user(site, user), actor=admin)
    return _render_page(
        request, site, position, f"It resets the password of {user} once, within one day.", path
    )


@router.get("/users/{user}/delete")
def show_deletion_form(request: Request, site: CurrentSite, admin: Admin, user: str) -> Response:
    return render_form_page(request, "account/delete.html", user=users.get_user(site, user))


@router.post("/users/{user}/delete")
def delete_user(site: CurrentSite, admin: Admin, user: str, position: ListPosition) -> Response:
    account_deletion.delete_user(site, users.get_user(site, user), actor=admin)
    return _redirect_to_list(position)


@router.post("/invitations")
def create_invitation(
    request: Request, site: CurrentSite, admin: Admin, options: Annotated[invitations.Terms, Form()]
) -> Response:
    _, path = invitations.create_invitation(site, options, actor=admin)
    people = "one person" if options.uses == 1 else f"{options.uses:,} people"
    purpose = {
        "invited": f"It lets {people} sign up.",
        "open": "Sign-up is open to everyone, so it has no effect until sign-up is by invitation.",
        "closed": "Sign-up is closed, so it will not work until sign-up is by invitation.",
    }[signup.get_signup_mode(site)]
    return _render_page(request, site, ("", 1), purpose, path)


@router.post("/invitations/{id}/revoke")
def revoke_invitation(site: CurrentSite, admin: Admin, id: int) -> Response:
    invitations.revoke_invitation(site, id, actor=admin)
    return RedirectResponse("/admin/users#invitations", 303)


def _render_page(
    request: Request, site: Site, position: tuple[str, int], purpose: str = "", path: str = ""
) -> Response:
    find, page = position
    accounts = fetch_page(partial(users.list_users, site, containing=find), page)
    return render_page(
        request,
        "admin/users.html",
        boards=[
            (benchmark, ensure_baseline_entries(site, benchmark))
            for benchmark in list_benchmarks(site)
        ],
        grants=data_access.list_grants(site, accounts.rows),
        invitations=invitations.list_invitations(site),
        find=find,
        page=accounts,
        purpose=purpose,
        new_link=path and build_absolute_url(request, path),
    )


def _redirect_to_list(position: tuple[str, int]) -> Response:
    find, page = position
    return RedirectResponse(f"/admin/users?{urlencode({'find': find, 'page': page})}", 303)

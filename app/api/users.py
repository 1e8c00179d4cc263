"""Admin routes for accounts and invitations."""

from datetime import datetime
from functools import partial

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from motionboard.app.dependencies import Admin, CurrentSite, PageNumber, build_absolute_url
from motionboard.app.pagination import REST_PAGE_SIZE, fetch_page
from motionboard.store.accounts import invitations, passwords, signup, tokens, users
from motionboard.store.maintenance import account_deletion

router = APIRouter(tags=["accounts"])


class Secret(BaseModel):
    token: str


class Password(BaseModel):
    password: str


class NewUser(Password):
    name: str
    admin: bool = False


class UserInfo(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    name: str
    email: str | None
    is_admin: bool
    can_submit_code: bool = Field(description="Admins may submit code without this permission")
    suspended: bool
    created_at: datetime


class Switch(BaseModel):
    on: bool


class Link(BaseModel):
    link: str = Field(description="Shown only once")


class InvitationInfo(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: int
    note: str
    uses: int
    used: int
    expires_at: datetime


class NewInvitation(Link, InvitationInfo):
    pass


@router.get("/users")
def list_users(site: CurrentSite, _: Admin, find: str = "", page: PageNumber = 1) -> list[UserInfo]:
    """Admins: search accounts by name or e-mail address, newest first, 100 per page."""
    matches = fetch_page(partial(users.list_users, site, containing=find), page, REST_PAGE_SIZE)
    return [UserInfo.model_validate(user) for user in matches.rows]


@router.post("/users", status_code=201)
def add_user(site: CurrentSite, admin: Admin, body: NewUser) -> Secret:
    """Admins: create an account, and return its first API token."""
    user = users.add_user(site, body.name, body.password, admin=body.admin, actor=admin)
    return Secret(token=tokens.create_api_token(site, user, tokens.FIRST_TOKEN_NAME))


@router.put("/users/{name}/password", status_code=204)
def set_password(site: CurrentSite, admin: Admin, name: str, body: Password) -> None:
    """Admins: set an account's password, which revokes its sessions and API tokens."""
    passwords.set_password(site, users.get_user(site, name), body.password, actor=admin)


@router.post("/users/{name}/reset-link", name="make_reset_link", status_code=201)
def create_reset_link(request: Request, site: CurrentSite, admin: Admin, name: str) -> Link:
    """Admins: create a single-use password reset link, valid for one day."""
    path = passwords.create_reset_link(site, users.get_user(site, name), actor=admin)
    return Link(link=build_absolute_url(request, path))


@router.put("/users/{name}/admin", status_code=204)
def set_admin(site: CurrentSite, admin: Admin, name: str, body: Switch) -> None:
    """Admins: grant or revoke the admin role."""
    users.set_admin(site, users.get_user(site, name), body.on, actor=admin)


@router.put("/users/{name}/code", status_code=204)
def set_code_permission(site: CurrentSite, admin: Admin, name: str, body: Switch) -> None:
    """Admins: grant the permission to submit code, or revoke it and cancel the pending code."""
    users.set_code_permission(site, users.get_user(site, name), body.on, actor=admin)


@router.put("/users/{name}/suspended", status_code=204)
def set_suspended(site: CurrentSite, admin: Admin, name: str, body: Switch) -> None:
    """Admins: suspend an account, which blocks its sessions and tokens, or restore it."""
    users.set_suspended(site, users.get_user(site, name), body.on, actor=admin)


@router.delete("/users/{name}", status_code=204)
def delete_user(site: CurrentSite, admin: Admin, name: str) -> None:
    """Admins: delete an account, and erase what it submitted outside a team."""
    account_deletion.delete_user(site, users.get_user(site, name), actor=admin)


@router.get("/signup-mode")
def get_signup_mode(site: CurrentSite) -> signup.SignupSetting:
    """Return whether sign-up is open, by invitation or closed."""
    return signup.SignupSetting(mode=signup.get_signup_mode(site))


@router.put("/signup-mode", status_code=204)
def set_signup_mode(site: CurrentSite, admin: Admin, body: signup.SignupSetting) -> None:
    """Admins: set the sign-up mode, which then takes precedence over `MOTIONBOARD_SIGNUP`."""
    signup.set_signup_mode(site, body.mode, actor=admin)


@router.get("/invitations")
def list_invitations(site: CurrentSite, _: Admin) -> list[InvitationInfo]:
    """Admins: list the invitations that have not expired, without their links."""
    return [InvitationInfo.model_validate(row) for row in invitations.list_invitations(site)]


@router.post("/invitations", name="invite", status_code=201)
def create_invitation(
    request: Request, site: CurrentSite, admin: Admin, options: invitations.Terms
) -> NewInvitation:
    """Admins: create a sign-up link for a site where sign-up is by invitation."""
    invitation, path = invitations.create_invitation(site, options, actor=admin)
    return NewInvitation.model_validate(
        dict(InvitationInfo.model_validate(invitation))
        | {"link": build_absolute_url(request, path)}
    )


@router.delete("/invitations/{id}", status_code=204)
def revoke_invitation(site: CurrentSite, admin: Admin, id: int) -> None:
    """Admins: revoke an invitation. Accounts already created with it are kept."""
    invitations.revoke_invitation(site, id, actor=admin)

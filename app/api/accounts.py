"""Routes for the current account and its API tokens."""

from datetime import datetime

from fastapi import APIRouter
from pydantic import BaseModel, Field

from motionboard.app.api.users import Secret
from motionboard.app.dependencies import BearerSecret, CurrentSite, CurrentUser, TokenId
from motionboard.store.accounts import tokens
from motionboard.store.maintenance import account_deletion

router = APIRouter(tags=["accounts"])


class Account(BaseModel):
    name: str
    is_admin: bool


class TokenInfo(BaseModel):
    id: int
    name: str
    created_at: datetime


class TokenName(BaseModel):
    name: str


class Confirmation(BaseModel):
    confirmation: str = Field(description="Your password or, if you have none, your user name")


@router.get("/me", name="me")
def get_own_account(user: CurrentUser) -> Account:
    """Return the account that the token belongs to."""
    return Account.model_validate(user, from_attributes=True)


@router.post("/me/deletion", status_code=204)
def delete_own_account(site: CurrentSite, user: CurrentUser, body: Confirmation) -> None:
    """Delete your account, and erase what it submitted outside a team. It cannot be undone."""
    account_deletion.delete_own_account(site, user, body.confirmation)


@router.get("/tokens")
def list_tokens(site: CurrentSite, user: CurrentUser) -> list[TokenInfo]:
    """List your API tokens, without their secrets."""
    api_tokens = tokens.list_api_tokens(site, user)
    return [TokenInfo.model_validate(token, from_attributes=True) for token in api_tokens]


@router.post("/tokens", status_code=201)
def create_token(
    site: CurrentSite, user: CurrentUser, bearer: BearerSecret, token: TokenName
) -> Secret:
    """Create an API token, shown only once. Revoking the token that created it revokes it too."""
    return Secret(token=tokens.create_api_token(site, user, token.name, bearer=bearer))


@router.delete("/tokens/{id}", status_code=204)
def revoke_token(site: CurrentSite, user: CurrentUser, bearer: BearerSecret, id: TokenId) -> None:
    """Revoke a token and the tokens created with it, except the one used for this request."""
    tokens.revoke_api_token(site, user, id, bearer=bearer)

"""The page on which a site's first admin is created."""

from fastapi import APIRouter, Request, Response

from motionboard.app.dependencies import CurrentSite, FormText, Viewer
from motionboard.app.pages import cookies
from motionboard.app.pages.forms import render_form_page
from motionboard.store.accounts import first_admin

router = APIRouter()


@router.get("/setup")
def show_setup_form(request: Request, site: CurrentSite, _: Viewer, code: str = "") -> Response:
    first_admin.validate_setup_code(site, code)
    return render_form_page(request, "account/setup.html")


@router.post("/setup")
def create_first_admin(
    request: Request,
    site: CurrentSite,
    username: FormText = "",
    password: FormText = "",
    code: str = "",
) -> Response:
    user = first_admin.create_first_admin(site, username.strip(), password, code=code)
    return cookies.create_login_response(request, site, user, "/admin")

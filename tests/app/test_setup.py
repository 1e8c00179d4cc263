"""Creating a site's first admin through the setup link."""

import pytest
from sqlalchemy import update

from motionboard.store.accounts import users
from motionboard.store.accounts.first_admin import issue_setup_path
from motionboard.store.tables import User
from tests.support.in_process_site import generate_user_name, list_audit_actions, override_settings
from tests.support.servers import PASSWORD, Account


def demote_admins(site):
    with site.site.begin_transaction() as session:
        session.execute(update(User).values(is_admin=False))


@pytest.fixture
def setup_path(site):
    demote_admins(site)
    return issue_setup_path(site.site)


def post_setup(site, path, name, password=PASSWORD):
    return Account(site).http.post(path, data={"username": name, "password": password})


def test_setup_link_creates_one_admin_while_signup_is_closed(site, setup_path):
    override_settings(site, signup="closed")
    name = generate_user_name()
    assert site.visitor.http.get(setup_path).status_code == 200
    assert post_setup(site, setup_path, name, "short").status_code == 422
    assert post_setup(site, setup_path, name).headers["location"] == "/admin"
    assert users.verify_credentials(site.site, name, PASSWORD).is_admin
    assert list_audit_actions(site, name) == [(name, "add user")]
    assert issue_setup_path(site.site) is None
    demote_admins(site)
    assert post_setup(site, setup_path, generate_user_name()).status_code == 403


def test_setup_requires_the_latest_code_and_a_site_without_admins(site, setup_path):
    name, latest_path = generate_user_name(), issue_setup_path(site.site)
    for path in "/setup", setup_path:
        assert site.visitor.http.get(path).status_code == 403
        assert post_setup(site, path, name).status_code == 403
    site.create_account(admin=True)
    assert post_setup(site, latest_path, name).status_code == 403
    assert users.find_user(site.site, name) is None

"""The admin pages in Chromium: they save all that was typed, and say what they did."""

from playwright.sync_api import expect

from motionboard.app.dependencies import LOGIN_COOKIE
from motionboard.store.accounts import tokens, users
from tests.support.servers import PASSWORD, create_empty_board


def test_admin_edits_and_deletes_a_benchmark_and_adds_an_account(
    browser, server_factory, challenge_benchmark
):
    site = server_factory("embedded")
    admin, board = site.create_account(admin=True), create_empty_board(site, challenge_benchmark)
    secret = tokens.create_login_token(site.site, users.get_user(site.site, admin.name))
    with browser.new_context(base_url=site.url) as context:
        context.add_cookies([{"name": LOGIN_COOKIE, "value": secret, "url": site.url}])
        page = context.new_page()

        def click_button(name):
            page.get_by_role("button", name=name, exact=True).click()

        page.goto(f"/admin/benchmarks/{board.name}")
        page.get_by_label("Description").fill("Predict **duets**.")
        page.get_by_label("Licence and credit").fill("CC BY")
        page.get_by_role("textbox", name="Closes").first.fill("now")
        click_button("Save the settings")
        click_button("Close now")
        expect(page.get_by_label("Licence and credit")).to_have_value("CC BY")
        page.get_by_role("link", name="Data and rules").click()
        expect(page.locator(".markdown strong")).to_have_text("duets")

        page.goto(f"/admin/audit?find=Change rules {board.name}")
        page.get_by_role("link", name=board.name, exact=True).click()
        page.get_by_role("link", name="Delete…").click()
        for name, role, text in ("yes", "alert", board.name), (board.name, "status", "deleted"):
            page.get_by_label("Type its name").fill(name)
            click_button("Delete the benchmark")
            expect(page.get_by_role(role).filter(has_text=text)).to_be_visible()

        page.goto("/admin/users")
        page.get_by_label("User name").fill(f"{admin.name}-guest")
        click_button("Add the account")
        link = page.locator("#new-link pre").inner_text()
        context.clear_cookies()
        page.goto(link)
        page.get_by_label("New password").fill(PASSWORD)
        with page.expect_navigation():
            page.get_by_label("New password").press("Enter")
        assert users.verify_credentials(site.site, f"{admin.name}-guest", PASSWORD)

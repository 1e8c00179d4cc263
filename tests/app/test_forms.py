"""The behaviour that all forms share, in Chromium: repeats, errors, confirmation and files."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from sqlalchemy import select

from motionboard.app.dependencies import LOGIN_COOKIE
from motionboard.store.accounts import tokens, users
from motionboard.store.tables import FormReceipt
from tests.support.challenges import create_team, set_rules
from tests.support.predictions import encode_npy, predict_damped, predict_each_scene
from tests.support.servers import PASSWORD, Account, create_empty_board


@pytest.fixture(scope="module")
def site(server_factory):
    return server_factory("embedded")


@pytest.fixture(scope="module")
def shared_board(site, synthetic_benchmark):
    return create_empty_board(site, synthetic_benchmark)


@pytest.fixture(scope="module")
def page(browser, site):
    with browser.new_context(base_url=site.url, reduced_motion="reduce") as context:
        yield context.new_page()


def log_in(page, account):
    site = account.installation
    secret = tokens.create_login_token(site.site, users.get_user(site.site, account.name))
    page.context.add_cookies([{"name": LOGIN_COOKIE, "value": secret, "url": site.url}])
    return account


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_concurrent_posts_of_one_form_run_once(server):
    name = f"{server.create_account().name}-twin"
    form = {"form.key": name, "form.page": "/signup", "username": name, "password": PASSWORD}
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: Account(server).http.post("/signup", data=form), "ab")
    assert (first.status_code, second.status_code) == (303, 303)
    assert first.cookies[LOGIN_COOKIE] == second.cookies[LOGIN_COOKIE]
    with server.site.open_read_session() as session:
        assert first.cookies[LOGIN_COOKIE] not in "".join(
            session.scalars(select(FormReceipt.response))
        )


def test_repeated_upload_without_javascript_creates_one_submission(site, shared_board):
    http, path = site.create_account().http, f"/benchmarks/{shared_board.name}/submit"
    url = path + re.search(r'action="(\?request_key=\w+)"', http.get(path).text)[1]
    files = {"files": ("sample.npz", shared_board.sample_path.read_bytes())}
    first, second = (http.post(url, data={"method": "Twice"}, files=files) for _ in range(2))
    assert first.headers["location"] == second.headers["location"]


def test_reload_creates_no_second_token(site, page):
    account = log_in(page, site.create_account())
    page.goto("/account")
    page.get_by_label("Token name").fill("laptop")
    click_button(page, "Create token")
    secret = page.locator("#new-token").inner_text()
    page.reload()
    expect(page.locator("#new-token")).to_have_text(secret)

    # Another session cannot read the stored response.
    log_in(page, account)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("already been sent")
    assert secret not in page.content()

    page.goto("/account/tokens")
    expect(page).to_have_url("/account")
    expect(page.locator("#tokens tr", has_text="laptop")).to_have_count(1)


def test_rejected_form_keeps_its_values_and_marks_the_field(site, shared_board, page):
    name = 'A "<b>" team'
    create_team(shared_board, name, site.create_account())
    account = log_in(page, site.create_account())
    page.goto(path := f"/benchmarks/{shared_board.name}/entries")
    (field := page.get_by_label("Team name")).fill(name)
    click_button(page, "Create a team")
    expect(field).to_have_accessible_description(
        f"{shared_board.name} has a team named {name} already."
    )
    expect(field).to_have_value(name)
    expect(field).to_be_focused()
    expect(page).to_have_url(path)

    field.fill("Another team")
    page.context.clear_cookies()
    click_button(page, "Create a team")
    expect(page.get_by_role("heading")).to_have_text("Your session has ended")
    log_in(page, account)
    click_button(page, "Send again")
    expect(page.get_by_role("heading", name="Entries of Another team")).to_be_visible()


def test_drastic_action_asks_first_without_javascript(site, shared_board, browser):
    owner = site.create_account()
    submission_id = owner.submit_predictions(shared_board)["id"]
    with browser.new_context(base_url=site.url, java_script_enabled=False) as context:
        log_in(page := context.new_page(), site.create_account(admin=True))
        page.goto(f"/submissions/{submission_id}")
        click_button(page, "Withdraw")
        expect(page.locator("main")).to_contain_text("only its authors can publish it again")
        assert owner.get_report(submission_id)["visibility"] == "public"
        click_button(page, "Withdraw the entry")
        expect(page).to_have_url(f"/submissions/{submission_id}")
    assert owner.get_report(submission_id)["visibility"] == "withdrawn"


def test_declined_confirmation_keeps_the_edits_and_saves_nothing(site, shared_board, page):
    log_in(page, site.create_account(admin=True))
    page.goto(path := f"/admin/benchmarks/{shared_board.name}")
    (title := page.locator("[name=title]")).fill("Unsaved title")
    page.locator("[name=closes_at]").fill("now")
    click_button(page, "Save the settings")
    click_button(page, "Go back")
    expect(page.get_by_role("alert")).to_contain_text("not been saved")
    expect(title).to_have_value("Unsaved title")
    page.goto(path)
    expect(title).to_have_value("")
    expect(page.locator("[name=closes_at]")).to_have_value("")


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
def test_only_unused_attempts_are_taken_back(server, board, admin, owner):
    path = f"/benchmarks/{board.name}/attempts"
    set_rules(admin, board, scores_in_total=1)
    for count in 2, 3:
        admin.call_api("POST", path, json={"user": owner.name, "count": count})
    for _ in range(2):
        owner.submit_predictions(board)
    assert admin.call_api("GET", path).json() == [{"user": owner.name, "count": 5, "unused": 4}]
    statuses = [
        a.call_api("DELETE", f"{path}/{owner.name}").status_code for a in (owner, admin, admin)
    ]
    assert statuses == [403, 204, 409]
    assert admin.call_api("GET", path).json() == [{"user": owner.name, "count": 1, "unused": 0}]


def test_correcting_one_file_keeps_the_others(site, shared_board, page, tmp_path):
    account = log_in(page, site.create_account())
    arrays = predict_each_scene(shared_board, predict_damped)
    paths = [tmp_path / f"{name}.npy" for name in arrays]
    for path, array in zip(paths, arrays.values(), strict=True):
        path.write_bytes(encode_npy(array))
    content = paths[0].read_bytes()
    paths[0].write_bytes(b"junk")
    page.goto(f"/benchmarks/{shared_board.name}/submit")
    page.get_by_label("Method name").fill("Corrected")
    page.get_by_label("Description").fill(description := "\n".join(["x" * 49] * 80))
    page.set_input_files("[name=files]", paths)
    click_button(page, "Upload and score")
    expect(page.get_by_role("alert")).to_contain_text(f"{paths[0].name} is not a NumPy file")

    # Chromium fires no change event if the input already has the chosen path.
    expect(page.locator("[name=files]")).to_have_value("")
    paths[0].write_bytes(content)
    page.set_input_files("[name=files]", paths[0])
    expect(page.locator("#selected-files li")).to_have_count(len(paths))
    click_button(page, "Upload and score")
    page.wait_for_url("/submissions/*")
    report = account.get_report(page.url.rpartition("/")[2], wait=30)
    assert (report["status"], len(report["files"])) == ("done", len(paths))
    assert report["description"] == description

"""The view that a reader selects, across pages in Chromium, and the home page's player."""

import io

import numpy as np
import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from motionboard.store.tables import Board
from tests.support.predictions import predict_each_scene, predict_zero_velocity
from tests.support.servers import PASSWORD, create_empty_board


@pytest.fixture(scope="module")
def site(server_factory):
    return server_factory("embedded")


def update_board(site, board, **values):
    with site.site.begin_transaction() as session:
        session.execute(update(Board).where(Board.name == board.name).values(values))


@pytest.fixture(scope="module")
def open_board(site, synthetic_benchmark):
    """A board with two entries, whose motion and futures are open until the module ends."""
    board, owner = create_empty_board(site, synthetic_benchmark), site.create_account()
    update_board(site, board, motion_open=True, futures_open=True)
    still = predict_each_scene(board, predict_zero_velocity)
    for predictions, method in (None, "Damped"), (still, "Still"):
        owner.get_analysis(owner.submit_predictions(board, predictions, method)["id"])
    yield board
    update_board(site, board, motion_open=False)


@pytest.fixture
def page(browser, site):
    options = {"reduced_motion": "reduce", "viewport": {"width": 390, "height": 800}}
    with browser.new_context(base_url=site.url, **options) as context:
        yield context.new_page()


def test_view_and_selection_persist_across_pages(site, open_board, page):
    def click_link(name):
        page.get_by_role("link", name=name, exact=True).click()

    title = "AJPE at 1000 ms"
    page.goto(f"/benchmarks/{open_board.name}?term=long&page_size=1")
    table_region = page.get_by_role("region", name="Leaderboard")
    table_region.evaluate("(region) => region.scrollTo(100, 0)")
    page.get_by_title(f"Rank by {title}").dispatch_event("click")
    page.wait_for_url("**/*metric=ajpe*")
    expect(table_region).to_have_js_property("scrollLeft", 100)
    ranked_heading = page.locator("th.ranked")
    expect(ranked_heading).to_contain_text("AJPE")
    expect(ranked_heading).to_be_in_viewport(ratio=0.99)
    page.get_by_role("checkbox").check()
    click_link("Next")
    page.get_by_role("checkbox").check()
    page.get_by_role("button", name="Compare selected").click()
    expect(page.locator(".entries li")).to_have_count(2)
    expect(page.get_by_role("heading", name=f"differences in {title}")).to_have_count(2)

    click_link("Damped")
    expect(page.locator(".headline")).to_contain_text(title)
    errors_url = page.get_by_role("link", name="Errors of each window").get_attribute("href")
    errors = np.load(io.BytesIO(site.visitor.http.get(errors_url).content))
    final_errors = {scene: errors[f"{scene}.ajpe"][:, -1] for scene in open_board.scenes}
    worst_scene = max(final_errors, key=lambda scene: final_errors[scene].max())
    page.get_by_role("button", name="Worst").click()
    expect(page.locator("#viewer-legend")).to_contain_text(
        f"{title}: {final_errors[worst_scene].max():.1f} mm"
    )
    page.locator("#viewer").get_by_label("Scene").select_option("indoor")
    expect(page.locator("#viewer")).to_have_attribute(
        "data-window", f"indoor/{final_errors['indoor'].argmax()}"
    )

    click_link("Street")
    click_link("Leaderboard")
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.get_by_role("columnheader", name="Date")).to_be_in_viewport(ratio=0.99)
    click_link("Verified+")
    click_link("Data and rules")
    click_link("Plots")
    expect(page.get_by_text(f"Street, by {title}")).to_be_visible()
    expect(page.get_by_role("link", name="Verified+")).to_have_attribute("aria-current", "page")
    view_url = page.url
    click_link("Log in")
    page.get_by_label("User name").fill(site.create_account().name)
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(page).to_have_url(view_url)


def test_home_page_plays_only_open_motion(site, open_board, page):
    # The home page plays the first open benchmark, and other tests have left some open.
    with site.site.begin_transaction() as session:
        other_boards = update(Board).where(Board.name != open_board.name)
        session.execute(other_boards.values(futures_open=False))
    page.goto("/")
    page.wait_for_selector("#viewer[data-window]")
    expect(page.get_by_role("button", name="Play")).to_be_visible()
    expect(page.locator("#viewer-clock")).not_to_have_text("0 ms")

    admin, api_path = site.create_account(admin=True), f"/{open_board.name}/windows"
    assert api_path in admin.http.get("/").text
    open_settings = {"motion_open": True, "futures_open": True, "inputs_hidden": False}
    for name, value in open_settings.items():
        update_board(site, open_board, **{name: not value})
        assert api_path not in admin.http.get("/").text
        update_board(site, open_board, **{name: value})

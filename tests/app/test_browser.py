"""The pages in Chromium. Any console error or request to another host fails a test."""

import base64
import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browsers import capture_canvas, list_serious_violations
from tests.support.challenges import (
    FAIR,
    GOOD,
    POOR,
    build_entry,
)
from tests.support.predictions import (
    encode_npy,
    predict_damped,
    predict_each_scene,
    predict_zero_velocity,
)
from tests.support.servers import PASSWORD, require_installed

pytestmark = pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)


@pytest.fixture
def page(browser, stopped_site):
    errors = []
    # With reduced motion, the viewer does not play, which would occupy a core.
    with browser.new_context(base_url=stopped_site.url, reduced_motion="reduce") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda m: m.type == "error" and "422" not in m.text and errors.append(m))
        allowed_prefixes = stopped_site.url, "data:", "blob:"
        page.on(
            "request",
            lambda request: request.url.startswith(allowed_prefixes) or errors.append(request),
        )
        yield page
    assert errors == []


def submit_credentials(page, name):
    page.get_by_label("User name").fill(name)
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")


def drop_file(page, name, content):
    transfer = page.evaluate_handle(
        """([name, text]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.from(atob(text), c => c.charCodeAt(0))], name));
            return transfer;
        }""",
        [name, base64.b64encode(content).decode()],
    )
    page.dispatch_event("#drop-zone", "drop", {"dataTransfer": transfer})


def assert_accessible(page):
    for scheme, width in ("dark", 360), ("light", 1280):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert list_serious_violations(page) == [], (page.url, scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, page.url


def wait_for_analysis(page):
    """Wait for a submission's last reload, which would discard input or interrupt a click."""
    expect(page.locator("body:not(:has(#waiting)) #status")).to_have_text("Done")


def get_method_links(page):
    """Return the links of the leaderboard's entries, except the reference entries."""
    return page.locator("tbody .method").filter(has_not_text="Reference").locator("> a")


def test_new_user_signs_up_submits_publishes_and_withdraws(stopped_site, page, synthetic_benchmark):
    page.emulate_media(reduced_motion="no-preference")
    stopped_site.start_server("--no-worker")
    board = stopped_site.add_benchmark(synthetic_benchmark)
    stopped_site.create_account().enqueue_predictions(
        board, predict_each_scene(board, predict_zero_velocity), "Ahead in the queue"
    )
    page.goto(f"/benchmarks/{board.name}")
    page.get_by_role("link", name="Submit", exact=True).click()
    page.locator("main").get_by_role("link", name="Sign up").click()
    submit_credentials(page, "newcomer")

    page.get_by_label("Method name").fill("Dropped")
    page.get_by_label("Keep it private").check()
    page.set_input_files("[name=files]", {"name": "x.npy", "mimeType": "a/b", "buffer": b"junk"})
    page.get_by_role("button", name="Upload and score").click()
    expect(page.get_by_role("alert")).to_contain_text("x.npy is not a NumPy file")
    page.get_by_role("button", name="Remove").click()
    for name, array in predict_each_scene(board, predict_damped).items():
        drop_file(page, f"{name}.npy", encode_npy(array))
    expect(page.locator("#selected-files li")).to_have_count(5)
    page.get_by_role("button", name="Upload and score").click()

    expect(page.locator("#status-text")).to_have_text("Number 2 in the queue")
    stopped_site.start_worker()
    wait_for_analysis(page)
    expect(page.locator("table.score-table tbody tr")).to_have_count(4 * 6)
    page.get_by_label("Code link").fill("https://example.org/code")
    page.get_by_role("button", name="Save").click()
    page.get_by_role("button", name="Publish").click()
    page.get_by_role("link", name="Leaderboard").click()
    expect(get_method_links(page)).to_have_text(["Dropped", "Ahead in the queue"])
    expect(page.get_by_role("link", name="Code")).to_have_attribute(
        "href", "https://example.org/code"
    )

    page.get_by_role("link", name="Street").click()
    page.get_by_role("link", name="Long term", exact=True).click()
    for _ in range(2):
        page.get_by_title("Rank by RFDE at 720 ms").click()
    expect(page).to_have_url(
        re.compile("scene=street&term=long&metric=rfde&horizon_ms=720&reverse")
    )
    expect(get_method_links(page)).to_have_text(["Ahead in the queue", "Dropped"])

    page.get_by_role("link", name="Dropped").click()
    page.get_by_role("button", name="Withdraw").click()
    page.get_by_role("link", name="Leaderboard").click()
    expect(page.get_by_text("Ranked by RFDE at 720 ms")).to_be_visible()
    expect(get_method_links(page)).to_have_text(["Ahead in the queue"])
    page.get_by_role("link", name="Verified+").click()
    expect(get_method_links(page)).to_have_count(0)


def test_upload_and_cancel_work_without_javascript(stopped_site, browser, tiny_benchmark):
    stopped_site.start_server("--no-worker")
    with browser.new_context(base_url=stopped_site.url, java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(f"/benchmarks/{stopped_site.add_benchmark(tiny_benchmark).name}/submit")
        submit_credentials(page, stopped_site.create_account().name)
        page.get_by_label("Method name").fill("Plain")
        page.set_input_files("[name=files]", tiny_benchmark.sample_path)
        page.get_by_role("button", name="Upload and score").click()
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#status")).to_have_text("Cancelled")


@pytest.mark.usefixtures("forked_children")
def test_training_form_produces_reference_entry_and_reusable_weights(
    stopped_site, page, tiny_benchmark
):
    stopped_site.start()
    stopped_site.add_benchmark(tiny_benchmark)
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/admin/training")
    submit_credentials(page, stopped_site.create_account(admin=True).name)
    expect(page.get_by_label("Adversarial weight")).to_be_hidden()
    page.get_by_label("Model").select_option("mrt")
    expect(page.get_by_label("Adversarial weight")).to_have_attribute("placeholder", "0.0005")
    page.get_by_label("Epochs", exact=True).fill("9")
    page.get_by_label("Seeds").fill("1, 1")
    page.get_by_role("button", name="Start training").click()
    expect(page.get_by_role("alert")).to_contain_text("distinct seeds")
    page.get_by_label("Seeds").fill("7")
    page.get_by_role("button", name="Start training").click()

    expect(page.locator("#status-text")).to_contain_text(
        re.compile("of 9 ·.*left", re.S), timeout=60_000
    )
    expect(page.locator("#status")).to_have_text("Done", timeout=90_000)
    expect(page.get_by_role("img", name="Validation").locator(".marker")).to_have_count(9)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "mrt-seed-7.safetensors"

    page.get_by_role("link", name="Scores").click()
    page.wait_for_url("/submissions/*")
    wait_for_analysis(page)
    page.get_by_role("link", name="Leaderboard").click()
    page.get_by_role("link", name="Submit", exact=True).click()
    page.get_by_label("Method name").fill("Same weights")
    page.set_input_files("[name=files]", download.value.path())
    page.get_by_role("button", name="Upload and score").click()
    expect(page.locator("h1")).to_contain_text("Verified", timeout=60_000)
    expect(page.get_by_text("7.28M parameters · 0.267 GMAC")).to_be_visible()


def download_file(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.path().read_bytes()


def test_viewer_comparison_and_exports_respond_to_input(stopped_site, page, synthetic_benchmark):
    stopped_site.start()
    board = stopped_site.add_benchmark(synthetic_benchmark)
    admin = stopped_site.create_account(admin=True)
    submission_id = admin.submit_predictions(board, method="Damped")["id"]
    admin.get_analysis(admin.get_reference_ids(board)["zero-velocity"])
    admin.get_analysis(submission_id)
    listing = admin.call_api("GET", f"/benchmarks/{board.name}/windows?id={submission_id}").json()
    scene_listing = listing["scenes"][1]
    page.goto(f"/submissions/{submission_id}")
    page.locator("main").get_by_role("link", name="Log in").click()
    submit_credentials(page, admin.name)

    viewer, canvas = page.locator("#viewer"), page.locator("canvas")
    viewer.get_by_label("Scene").select_option("street")
    for rank in "best", "worst":
        page.get_by_role("button", name=rank).click()
        expect(viewer).to_have_attribute("data-window", f"street/{scene_listing[rank]}")

    def get_canvas_point():
        canvas.evaluate("(canvas) => canvas.scrollIntoView()")
        return (canvas.bounding_box()[side] + 100 for side in "xy")

    def drag():
        x, y = get_canvas_point()
        page.mouse.move(x, y), page.mouse.down(), page.mouse.move(x + 60, y), page.mouse.up()

    def pinch():
        (x, y), touch = get_canvas_point(), page.context.new_cdp_session(page)
        for kind, offset in ("touchStart", 70), ("touchMove", 40), ("touchEnd", 0):
            touch_points = [{"x": x + side * offset, "y": y} for side in (-1, 1) if offset]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touch_points})

    frame_hashes = [hash(capture_canvas(page))]
    for change in (
        lambda: viewer.get_by_label("Time").fill("800"),
        drag,
        pinch,
        *(partial(canvas.press, key) for key in ("ArrowLeft", "-", ".")),
        viewer.get_by_label("True motion").uncheck,
    ):
        change()
        frame_hashes.append(hash(capture_canvas(page)))
        assert len(set(frame_hashes)) == len(frame_hashes), change
    canvas.press("Space")
    expect(viewer.get_by_label("Time")).not_to_have_value("840")
    page.get_by_role("button", name="Pause").click()

    page.get_by_role("link", name="Leaderboard").click()
    for method in "Damped", "zero-velocity":
        page.get_by_label(f"Compare {method}").check()
    page.get_by_role("button", name="Compare selected").click()
    expect(page.locator(".difference-list li")).to_have_text(
        [re.compile(r"Damped\s+is better than\s+zero-velocity by")]
    )
    page.get_by_role("button", name="Add").click()
    expect(page.locator("[aria-label=Differences] tbody tr")).to_have_count(3)
    window_link = page.get_by_role("region", name="largest differences").get_by_role("link").first
    window_link.click()
    expect(viewer).to_have_attribute("data-window", window_link.get_attribute("href").split("=")[1])
    overlaid = capture_canvas(page)
    page.get_by_role("button", name="Side by side").click()
    assert capture_canvas(page) != overlaid
    viewer.get_by_label("Speed").select_option("2")
    assert download_file(page, page.get_by_role("button", name="Save picture")).startswith(
        b"\x89PNG"
    )
    assert len(download_file(page, page.get_by_role("button", name="Save video"))) > 10_000
    assert rb"\toprule" in download_file(page, page.get_by_role("link", name="LaTeX"))


def test_pages_have_no_serious_accessibility_violations(stopped_site, page, synthetic_benchmark):
    stopped_site.start()
    board = stopped_site.add_benchmark(synthetic_benchmark)
    admin = stopped_site.create_account(admin=True)
    report = admin.submit_predictions(board, method="W" * 100, code_url="https://example.org")
    ids = [report["id"], *admin.get_reference_ids(board).values()]
    assert {admin.get_analysis(submission_id)["status"] for submission_id in ids} == {"done"}
    board_path = f"/benchmarks/{board.name}"
    page.goto("/login")
    submit_credentials(page, admin.name)
    page.wait_for_url(lambda url: "login" not in url)
    paths = ["/", "/published", "/account", "/admin", "/admin/queue", f"/submissions/{ids[0]}"]
    paths += [board_path + part for part in ("", "/plots", "/data", "/submit")]
    paths += [f"{board_path}/compare?id={ids[0]}&id={ids[1]}"]
    for path in paths:
        page.goto(path)
        assert_accessible(page)


def test_copied_shell_snippet_submits_an_entry(stopped_site, page, tiny_benchmark, tmp_path):
    require_installed(shutil.which("curl"), "curl")
    board = stopped_site.add_benchmark(tiny_benchmark)
    admin = stopped_site.start().create_account(admin=True)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"/benchmarks/{board.name}/data")
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    environment = stopped_site.environment | {"MOTIONBOARD_TOKEN": admin.token}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    snippet = page.evaluate("navigator.clipboard.readText()")
    output = subprocess.check_output(["sh", "-c", snippet], env=environment, cwd=tmp_path)
    assert admin.get_report(json.loads(output)["id"], wait=30)["status"] == "done"


def test_admin_pages_work_in_narrow_viewport(stopped_site, page, tiny_benchmark):
    stopped_site.start()
    board = stopped_site.add_benchmark(tiny_benchmark)
    member, admin = stopped_site.create_account(), stopped_site.create_account(admin=True)
    submission_id = admin.submit_predictions(board, method="W" * 100, description="w" * 500)["id"]
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"/admin/benchmarks/{board.name}")
    submit_credentials(page, admin.name)
    page.get_by_label("Licence and credit").fill("CC BY <4.0>")
    page.get_by_role("button", name="Save the settings").click()
    assert "CC BY &lt;4.0&gt;" in member.http.get(f"/benchmarks/{board.name}/data").text
    page.goto("/admin/users")
    page.get_by_role("button", name="Allow", exact=True).click()
    page.get_by_role("button", name="Allow code").click()
    expect(page.get_by_text("Allowed", exact=True)).to_have_count(2)
    assert member.call_api("GET", f"/benchmarks/{board.name}/inputs").status_code == 200

    page.goto("/account")
    page.get_by_label("Token name").fill("phone")
    page.get_by_role("button", name="Create token").click()
    bearer = {"Authorization": f"Bearer {page.locator('#new-token').inner_text()}"}
    assert stopped_site.visitor.call_api("GET", "/me", headers=bearer).json()["name"] == admin.name
    page.get_by_role("button", name="Revoke").last.click()
    page.get_by_role("button", name="Revoke the token").click()
    expect(page.get_by_role("button", name="Revoke")).to_have_count(1)
    assert stopped_site.visitor.call_api("GET", "/me", headers=bearer).status_code == 401

    pages = [f"/benchmarks/{board.name}{part}" for part in ("", "/data", "/submit")]
    for path in (
        "/",
        *pages,
        f"/submissions/{submission_id}",
        "/account",
        "/admin",
        "/admin/training",
        "/docs",
    ):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    page.get_by_text("/benchmarks/{name}/submissions").first.click()
    expect(page.get_by_text("Queue predictions, a checkpoint or code")).to_be_visible()


def test_challenge_runs_from_rules_to_final_ranking(stopped_site, page, challenge_benchmark):
    stopped_site.start()
    challenge = stopped_site.add_benchmark(challenge_benchmark)
    admin = stopped_site.create_account(admin=True)
    founder, teammate, other_user = (stopped_site.create_account() for _ in range(3))
    for account in founder, teammate, other_user:
        admin.call_api("PUT", f"/benchmarks/{challenge.name}/access/{account.name}")
    board_path, button = (
        f"/benchmarks/{challenge.name}",
        partial(page.get_by_role, "button", exact=True),
    )

    def open_as(path, account):
        page.context.clear_cookies()
        page.goto(f"/login?next={path}")
        submit_credentials(page, account.name)
        page.wait_for_url(path)

    open_as(f"/admin{board_path}", admin)
    page.get_by_label("Closes").fill("2999-06-01 23:59")
    page.get_by_label("Scored submissions in total").fill("3")
    page.get_by_label("Opens").fill("now")
    button(name="Save the settings").click()
    expect(page.get_by_role("alert")).to_contain_text("a day, time and zone")
    page.get_by_label("Closes").fill("2999-06-01 23:59 AoE")
    button(name="Save the settings").click()
    expect(page.get_by_label("Closes")).to_have_value("2999-06-02 11:59 UTC")

    open_as(f"{board_path}/entries", founder)
    page.get_by_label("Team name").fill("<Lab>")
    button(name="Create a team").click()
    open_as(re.search(r"/teams/\w+", page.locator("pre").inner_text())[0], teammate)
    assert_accessible(page)
    button(name=f"Join as {teammate.name}").click()
    founder.submit_predictions(
        challenge, build_entry(challenge, GOOD, POOR), "Overfit", anonymous="true"
    )
    hidden_id = other_user.submit_predictions(challenge, build_entry(challenge), "Cheat")["id"]
    page.goto(f"{board_path}/submit")
    assert_accessible(page)
    page.get_by_label("Method name").fill("Steady")
    page.get_by_label("Anonymous").check()
    drop_file(page, "p.npz", build_entry(challenge, FAIR, GOOD))
    button(name="Upload and score").click()
    wait_for_analysis(page)
    button(name="Choose as final").click()
    page.goto(f"{board_path}/entries")
    expect(page.locator("tr", has_text="Steady")).to_contain_text("Chosen")
    assert_accessible(page)

    open_as(f"/submissions/{hidden_id}", admin)
    page.get_by_label("Reason for hiding").fill("Trained on the test split")
    button(name="Hide").click()
    page.goto(f"/admin{board_path}")
    page.get_by_label("Closes").fill("now")
    button(name="Save the settings").click()
    button(name="Close now").click()
    assert_accessible(page)
    for path in "/admin/entries", "/admin/audit":
        page.goto(path)
        assert_accessible(page)
    expect(page.locator("tbody tr")).to_contain_text(["Change rules", "Hide", "Change rules"])
    page.context.clear_cookies()
    page.goto(board_path)
    page.get_by_role("link", name="Final ranking").first.click()
    expect(get_method_links(page)).to_have_text(["Steady"])
    expect(page.locator("tr", has_text="Steady")).to_contain_text("Anonymous")
    assert_accessible(page)

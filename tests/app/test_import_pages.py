"""Adding a benchmark in a browser, from a directory of BVH files."""

import tomllib

from playwright.sync_api import expect

from benchmarks.mocap_files import write_bvh
from motionboard.evaluator.custom.importer import import_custom
from motionboard.store.boards.service import load_benchmark
from motionboard.store.imports.service import list_imports
from motionboard.worker.runner import run_job_inline
from tests.support.browsers import capture_canvas
from tests.support.in_process_site import create_logged_in_client, on_sqlite


@on_sqlite
def test_recordings_are_previewed_corrected_and_imported(site, browser, tiny_benchmark, tmp_path):
    (directory := tmp_path / "walks").mkdir()
    for seed in range(6):
        write_bvh(directory / f"walk_{seed}.bvh", seed, seconds=4, frame_rate=30)
    session = create_logged_in_client(site, site.create_account(admin=True).name)
    page = browser.new_page(base_url=site.url, reduced_motion="reduce")
    cookies = session.http.cookies.items()
    page.context.add_cookies([{"name": k, "value": v, "url": site.url} for k, v in cookies])

    def run_job():
        expect(page.get_by_text("Waiting for a worker")).to_be_visible()
        (record,) = list_imports(site.site, limit=2)
        run_job_inline(site.site, record)
        page.reload()

    page.goto("/admin/imports")
    page.get_by_label("Benchmark name").fill(site.add_benchmark(tiny_benchmark).name)
    page.locator("#dataset-directory").set_input_files(directory)
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_role("alert")).to_contain_text("already named")
    page.get_by_label("Benchmark name").fill("walks")
    page.get_by_role("button", name="Continue").dblclick()
    run_job()

    expect(page.locator("#viewer")).to_have_attribute("data-recording", "walk_0")
    expect(page.get_by_label("Up axis")).to_have_value("y")
    first_frame = capture_canvas(page)
    page.locator("#viewer-time").press("End")
    assert capture_canvas(page) != first_frame
    assert site.visitor.call_api("GET", "/benchmarks/walks").status_code == 404

    description = page.locator("[name=description]")
    # It is longer than other forms may be.
    description.fill(f"{description.input_value()}# {'x' * 140_000}")
    page.get_by_label("Observed frames").fill("12")
    page.get_by_label("Horizons in ms").fill("soon")
    page.get_by_role("button", name="Import", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("Expected numbers")
    expect(page.get_by_label("Observed frames")).to_have_value("12")
    page.locator("[name='windows.horizons_ms']").fill("200, 400")
    page.get_by_role("button", name="Import", exact=True).click()
    run_job()

    expect(page.get_by_role("heading", name="walks is ready")).to_be_visible()
    text = page.get_by_role("group", name="TOML").text_content()
    page.close()
    windows = tomllib.loads(text)["windows"]
    assert (windows["observed"], windows["horizons_ms"]) == (12, [200, 400])
    (directory / "walks.toml").write_text(text)
    expected = import_custom(directory, tmp_path / "home", "walks")
    assert load_benchmark(site.site, "walks").data_hash == expected.data_hash
